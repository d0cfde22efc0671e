"""Commands that prepare or serve a model."""

import time
from pathlib import Path
from typing import Annotated

import typer

from jaxinfer.cli.arguments import Model, Overrides, read_settings
from jaxinfer.config.values import format_bytes
from jaxinfer.pipeline import plan_for
from jaxinfer.runtime.programs import Programs


def serve(model: Model, overrides: Overrides = None) -> None:
    """Serve the OpenAI API."""
    from jaxinfer.serve import server

    server.serve(read_settings(model, overrides, log_level="info"))


def convert(
    source: Model,
    out: Annotated[Path, typer.Argument(help="The checkpoint folder to create.")],
    overrides: Overrides = None,
) -> None:
    """Convert a model to a checkpoint, with its values unchanged."""
    from jaxinfer import converters

    converters.convert(read_settings(source, overrides).model, out)
    print(out)


def compile(model: Model, overrides: Overrides = None) -> None:
    """Compile every bucket into the cache, so that later starts are warm."""
    plan = plan_for(read_settings(model, overrides))
    programs, began = Programs(plan), time.perf_counter()
    programs.prepare()
    print(plan.describe())
    for bucket in plan.buckets.generating():
        workspace = programs.workspace_bytes(bucket)
        print(f"  {bucket!s:<14} {format_bytes(workspace):>10} of workspace")
    print(f"Ready in {time.perf_counter() - began:.1f} s")
