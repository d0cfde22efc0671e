"""Compiling all of a model ahead of its start."""

import time
from collections.abc import Iterator
from dataclasses import replace

from jaxinfer.config import Settings
from jaxinfer.config.values import format_bytes
from jaxinfer.distributed.topology import topology_of
from jaxinfer.loader.deployment import Deployment, devices_for, needs_workers
from jaxinfer.loader.planning import conformer_plan_for, plan_for
from jaxinfer.loader.pooling_models import pooling_plan_for
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import task_of
from jaxinfer.models.task import Task
from jaxinfer.platform.device import Device, describe_target
from jaxinfer.platform.targets import Target, find_target
from jaxinfer.runtime.encoders.conformer import ConformerRunner
from jaxinfer.runtime.encoders.pooling import PoolingRunner
from jaxinfer.runtime.plan import Plan
from jaxinfer.spec_decode.runner import runner_for


def compile_model(settings: Settings, target: str | None) -> Iterator[str]:
    """Gives the lines of a report."""
    topology, began = topology_of(settings), time.perf_counter()
    if not target and needs_workers(topology):
        Deployment(settings, compile_all=True).close()
        yield f"The workers have compiled and loaded it in {time.perf_counter() - began:.1f} s"
        return
    devices = [describe_target(target, topology.ranks.count)] if target else devices_for(topology)
    bundle, began = open_model(settings.model), time.perf_counter()
    if task_of(bundle) is Task.SPEECH_TRANSDUCE:
        ConformerRunner(acoustic := conformer_plan_for(settings, bundle, devices[0])).prepare()
        yield acoustic.describe()
    elif task_of(bundle) is Task.POOL:
        PoolingRunner(pooling := pooling_plan_for(settings, bundle, devices[0])).prepare()
        yield pooling.describe()
    else:
        yield from _compile_buckets(plan := plan_for(settings, bundle, devices[0]), devices)
        if target:
            yield _ceiling(plan, find_target(target))
    yield f"Compiled in {time.perf_counter() - began:.1f} s"


def _compile_buckets(plan: Plan, devices: list[Device]) -> Iterator[str]:
    for device in devices:
        (runner := runner_for(replace(plan, device=device))).prepare()
    programs = runner.programs
    yield plan.describe()
    for bucket in plan.buckets.generating():
        yield f"  {bucket!s:<14} {format_bytes(programs.workspace_bytes(bucket)):>10} of workspace"
    yield (
        f"{format_bytes(plan.device.memory)} of memory has room for "
        f"{plan.kv.fitting_tokens} tokens of KV"
    )


def _ceiling(plan: Plan, target: Target) -> str:
    """A token reads each active weight once. Stages take their turns, and `tp` ranks share it."""
    rate, size = target.bandwidth / plan.active_bytes, format_bytes(plan.active_bytes)
    return (
        f"Reading {size} a token at {target.gigabytes_a_second} GB/s sets a ceiling of "
        f"{rate:.0f} tokens a second for one request, without drafts"
    )
