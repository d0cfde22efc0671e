"""`jaxinfer compile`."""

import time
from typing import Annotated

import typer

from jaxinfer.assembly import plan_for
from jaxinfer.cli.arguments import Card, Model, Overrides, read_settings
from jaxinfer.config.values import format_bytes
from jaxinfer.device import describe_target
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.speculative_programs import SpeculativePrograms


def compile(
    model: Model,
    target: Annotated[
        str | None, typer.Option(help="h100: compile for that GPU without having one, and report.")
    ] = None,
    card: Card = None,
    overrides: Overrides = None,
) -> None:
    """Compile every bucket into the cache, so that later starts are warm."""
    settings = read_settings(model, overrides, {"model.card": card})
    plan = plan_for(settings, device=describe_target(target) if target else None)
    programs, began = Programs(plan), time.perf_counter()
    programs.prepare()
    SpeculativePrograms(programs).prepare()
    print(plan.describe())
    for bucket in plan.buckets.generating():
        print(f"  {bucket!s:<14} {format_bytes(programs.workspace_bytes(bucket)):>10} of workspace")
    print(
        f"{format_bytes(plan.device.memory)} of memory has room for "
        f"{plan.fitting_tokens} tokens of KV"
    )
    print(f"Compiled in {time.perf_counter() - began:.1f} s")
