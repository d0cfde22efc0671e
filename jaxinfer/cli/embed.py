"""`jaxinfer embed`."""

import sys
from typing import Annotated

import msgspec
from typer import Argument, Option

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.cli.request import piped_text
from jaxinfer.errors import ConfigError


@with_source
def embed(
    source: Source,
    texts: Annotated[
        list[str] | None, Argument(metavar="[TEXT]...", help="Or else each line of stdin.")
    ] = None,
    dimensions: Annotated[int | None, Option(help="Keep only so many.")] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's, such as query.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut texts that are too long.")] = False,
) -> None:
    """Print each text's embedding, as a line of JSON."""
    source, first = source.split(None)
    settings, texts = source.settings(), [its for its in (first, *(texts or ())) if its is not None]
    if not texts and sys.stdin.isatty():
        raise ConfigError("give texts, as arguments or as the lines of stdin")
    if not texts and (piped := piped_text()):
        texts = piped.removesuffix("\n").split("\n")
    from jaxinfer.loader.models import load_model

    loaded = load_model(settings, compile_all=False)
    pooler = loaded.pooler("embed")
    for vector in pooler.run(pooler.embed(texts, dimensions, prompt_name, truncate or None)):
        print(msgspec.json.encode(vector.tolist()).decode())
