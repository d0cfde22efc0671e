"""Whole steps for the GPUs that multiply with `mma`."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from jaxinfer.platform.targets import TARGETS
from tests.pallas_kernels.test_lean_steps import step
from tests.support.thunks import needs_cuda_plugin

pytestmark = needs_cuda_plugin


def dense_launches(target):
    """Of a layer, in decode and in prefill. `step` checks that each is one graph."""
    return [
        step("qwen3-8b", weights, 3, tokens, target=target).launches
        - step("qwen3-8b", weights, 2, tokens, target=target).launches
        for weights, tokens in [("nvfp4", 4), ("fp8", 2048)]
    ]


def hybrid_launches(target):
    two = "linear_attention", "full_attention"
    fewer, more = (
        step("qwen3.6-35b-a3b", "nvfp4", len(kinds), 4, target=target, layer_types=kinds)
        for kinds in (two, (*two, "linear_attention"))
    )
    step("qwen3.6-35b-a3b", "nvfp4", 2, 2048, target=target, layer_types=two)
    return [more.launches - fewer.launches]


@pytest.mark.exhaustive(
    when=lambda target, work: target not in ("rtx3090", "rtx5090") or work is hybrid_launches
)
@pytest.mark.parametrize("target", [name for name in TARGETS if name not in ("h100", "h200")])
@pytest.mark.parametrize(
    ("work", "launches", "spilt"), [(dense_launches, 11, 100), (hybrid_launches, 20, 400)]
)
def test_a_layer_takes_no_more_launches_than_on_an_h100(
    capfd, monkeypatch, target, work, launches, spilt
):
    """Mosaic keeps the first architecture that a process compiles for."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert max(child.submit(work, target).result()) <= launches
    report, (major, minor) = "".join(capfd.readouterr()), TARGETS[target].capability
    assert set(re.findall(r"for 'sm_(\d+)", report)) == {f"{major}{minor}"}
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= spilt
