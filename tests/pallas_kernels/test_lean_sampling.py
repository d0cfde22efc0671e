"""The launches of sampling and of routing, as XLA compiles them for an H100."""

from functools import partial

import numpy as np
import pytest
from jax import ShapeDtypeStruct

from jaxinfer.ops.sampling import SamplingRow
from tests.support.h100 import dump_for_h100
from tests.support.thunks import needs_cuda_plugin

pytestmark = needs_cuda_plugin


@pytest.fixture
def ops():
    from jaxinfer.ops.pallas.backend import PallasKernels

    return PallasKernels()


@pytest.mark.parametrize(("rows", "greedy", "most"), [(256, False, 6), (256, True, 3)])
def test_sampling_is_one_graph_that_copies_no_logits(ops, capfd, rows, greedy, most):
    logits, draws = ShapeDtypeStruct((rows, 151_936), "f"), np.float32([SamplingRow()] * rows)
    dump = dump_for_h100(capfd, partial(ops.sample, greedy=greedy), logits, draws)
    assert dump.launches <= most
    assert "kWhile" not in dump.kinds
    assert greedy or dump.outermost == ["kCommandBuffer"]
    assert dump.program.memory_analysis().temp_size_in_bytes < logits.size * 4 / 32


@pytest.mark.parametrize(("tokens", "experts", "most"), [(1, 256, 2), (2048, 256, 3), (37, 60, 3)])
def test_routing_and_grouping(ops, capfd, tokens, experts, most):
    def route(scores, count):
        ids, shares = ops.route(scores, 8, True, count)
        tiles = ops._by_expert(ids, experts, count, ops._expert_tile(ids.size / experts))
        return shares, tiles

    dump = dump_for_h100(capfd, route, ShapeDtypeStruct((tokens, experts), "f"), np.int32(1))
    assert dump.launches <= most
    assert "kWhile" not in dump.kinds
    assert " sort(" not in dump.program.as_text()
