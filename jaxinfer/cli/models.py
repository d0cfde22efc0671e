"""Commands that prepare or serve a model."""

from pathlib import Path
from typing import Annotated

import typer

from jaxinfer import converters
from jaxinfer.cli.arguments import Card, Model, Overrides, Spec, read_settings, spec_flags


def serve(model: Model, spec: Spec = None, card: Card = None, overrides: Overrides = None) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    from jaxinfer.serve import server

    flags = {"model.card": card} | spec_flags(spec)
    server.serve(read_settings(model, overrides, flags, log_level="info"))


def convert(
    source: Model,
    out: Annotated[Path, typer.Argument(help="The checkpoint folder to create.")],
    quantize: Annotated[str | None, typer.Option(help="fp8, nvfp4, int8 or int4.")] = None,
    overrides: Overrides = None,
) -> None:
    """Convert a model to a checkpoint, with its values unchanged unless it is to be quantized."""
    converters.convert(read_settings(source, overrides, {"model.quantize": quantize}).model, out)
    print(out)
