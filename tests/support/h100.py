"""Compiling one operation for an H100, with the options that a model's programs get."""

import os
import re
from types import SimpleNamespace
from unittest import mock

import jax

from jaxinfer.layers.ranks import SINGLE_RANK
from jaxinfer.platform.device import describe_target
from jaxinfer.runtime import compiler
from tests.support.thunks import dumped


def compile_for_h100(function, *arguments, donate=()):
    plan = SimpleNamespace(device=describe_target("h100"), cuda_graph=True, ranks=SINGLE_RANK)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=plan.device.sharding), arguments
    )
    lowered = jax.jit(function, donate_argnums=donate).lower(*placed)
    return lowered.compile(compiler.compiler_options(plan))


def dump_for_h100(capfd, function, *arguments, donate=()):
    """Also checks that ptxas spills no registers."""
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        dump = dumped(lambda: compile_for_h100(function, *arguments, donate=donate))
    report = "".join(capfd.readouterr())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) <= {"0"}
    assert "Performance Loss" not in report
    return dump
