"""The `jaxinfer` command."""

import io
import sys
from collections.abc import Sequence

import typer

from jaxinfer import allocator
from jaxinfer.cli import (
    bench,
    cache,
    chat,
    compile,
    inspect,
    models,
    perplexity,
    run,
    transcribe,
    worker,
)
from jaxinfer.errors import EngineError, Error

app = typer.Typer(
    help="Run language models on JAX, compiled ahead of time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    models.serve,
    run.run,
    chat.chat,
    transcribe.transcribe,
    models.convert,
    inspect.inspect,
    compile.compile,
    bench.bench,
    perplexity.perplexity,
    worker.worker,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what a terminal cannot encode
        sys.stdout.reconfigure(errors="replace")
    try:
        allocator.own_process()
        app(arguments, prog_name="jaxinfer")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, EngineError) else 2)
