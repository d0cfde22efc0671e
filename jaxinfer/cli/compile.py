"""`jaxinfer compile`."""

import time
from dataclasses import replace
from typing import Annotated

import typer

from jaxinfer.cli.arguments import Card, Model, Overrides, read_settings
from jaxinfer.config.values import format_bytes
from jaxinfer.distributed.topology import topology_of
from jaxinfer.loader.deployment import Deployment, devices_for, needs_workers
from jaxinfer.loader.planning import conformer_plan_for, plan_for
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import task_of
from jaxinfer.models import Task
from jaxinfer.platform.device import Device, describe_target
from jaxinfer.runtime.encoders.conformer import ConformerRunner
from jaxinfer.runtime.plan import Plan
from jaxinfer.spec_decode.runner import runner_for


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
    topology, began = topology_of(settings), time.perf_counter()
    if not target and needs_workers(topology):
        Deployment(settings, compile_all=True).close()
        print(f"The workers have compiled and loaded it in {time.perf_counter() - began:.1f} s")
        return
    devices = [describe_target(target, topology.ranks.count)] if target else devices_for(topology)
    bundle, began = open_model(settings.model), time.perf_counter()
    if task_of(bundle) is Task.SPEECH_TRANSDUCE:
        ConformerRunner(acoustic := conformer_plan_for(settings, bundle, devices[0])).prepare()
        print(acoustic.describe())
    else:
        _compile_buckets(plan_for(settings, bundle, devices[0]), devices)
    print(f"Compiled in {time.perf_counter() - began:.1f} s")


def _compile_buckets(plan: Plan, devices: list[Device]) -> None:
    for device in devices:
        (runner := runner_for(replace(plan, device=device))).prepare()
    programs = runner.programs
    print(plan.describe())
    for bucket in plan.buckets.generating():
        print(f"  {bucket!s:<14} {format_bytes(programs.workspace_bytes(bucket)):>10} of workspace")
    print(
        f"{format_bytes(plan.device.memory)} of memory has room for "
        f"{plan.kv.fitting_tokens} tokens of KV"
    )
