"""`jaxinfer compile`."""

import time

from jaxinfer.cli.arguments import Model, Overrides, read_settings
from jaxinfer.config.values import format_bytes
from jaxinfer.pipeline import plan_for
from jaxinfer.runtime.programs import Programs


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
