"""The commands, by name."""

import typer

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
