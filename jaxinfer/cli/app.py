"""The commands, by name."""

from typing import Annotated

import typer

import jaxinfer
from jaxinfer.cli import (
    batch,
    bench,
    cache,
    chat,
    compile,
    convert,
    embed,
    inspect,
    models,
    perplexity,
    run,
    serve,
    transcribe,
    worker,
)

app = typer.Typer(
    help="Run language models on JAX, compiled ahead of time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve.serve,
    run.run,
    chat.chat,
    batch.batch,
    transcribe.transcribe,
    embed.embed,
    models.pull,
):
    app.command()(command)
app.command("list")(models.list_models)
for command in (
    models.rm,
    convert.convert,
    inspect.inspect,
    compile.compile,
    bench.bench,
    perplexity.perplexity,
    worker.worker,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"jaxinfer {jaxinfer.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
