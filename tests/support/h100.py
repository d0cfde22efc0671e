"""Compiling one operation for a GPU that is not here, with a model's options."""

import os
import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax

from jaxinfer.layers.ranks import SINGLE_RANK
from jaxinfer.platform.device import describe_target, lowering_for
from jaxinfer.runtime import compiler
from tests.support.thunks import dumped


def compile_for(target, function, *arguments, donate=()):
    plan = SimpleNamespace(device=describe_target(target), cuda_graph=True, ranks=SINGLE_RANK)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=plan.device.sharding), arguments
    )
    with lowering_for(plan.device):
        lowered = jax.jit(function, donate_argnums=donate).lower(*placed)
    return lowered.compile(compiler.compiler_options(plan))


compile_for_h100 = partial(compile_for, "h100")


@contextmanager
def without_spills(capfd):
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        yield
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) <= {"0"}
    assert "Performance Loss" not in report


def dump_for_h100(capfd, function, *arguments, donate=()):
    with without_spills(capfd):
        return dumped(lambda: compile_for_h100(function, *arguments, donate=donate))
