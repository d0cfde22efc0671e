"""`jaxinfer compile`."""

from typing import Annotated

import typer

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.loader.eviction import within_limit
from jaxinfer.platform.targets import TARGETS


@with_source
def compile(
    source: Source,
    target: Annotated[
        str | None, typer.Option(help=f"Compile for a GPU that is not here: {', '.join(TARGETS)}.")
    ] = None,
) -> None:
    """Compile every bucket into the cache, so that later starts are warm."""
    settings = source.settings()
    from jaxinfer.loader.compiling import compile_model

    with within_limit():
        print(*compile_model(settings, target), sep="\n")
