"""`jaxinfer compile`."""

from typing import Annotated

import typer

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.loader.eviction import within_limit


@with_source
def compile(
    source: Source,
    target: Annotated[
        str | None, typer.Option(help="h100: compile for that GPU without having one, and report.")
    ] = None,
) -> None:
    """Compile every bucket into the cache, so that later starts are warm."""
    settings = source.settings()
    from jaxinfer.loader.compiling import compile_model

    with within_limit():
        print(*compile_model(settings, target), sep="\n")
