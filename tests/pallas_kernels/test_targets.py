"""Whole steps for the other GPUs than the H100."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pytest

from jaxinfer.ops import AttentionParams, Pages
from jaxinfer.platform.device import describe_target
from jaxinfer.platform.targets import TARGETS
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.programs import Programs
from tests.pallas_kernels.test_lean_steps import plan_of, step
from tests.support.h100 import compile_for
from tests.support.thunks import dumped, needs_cuda_plugin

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
@pytest.mark.parametrize("target", [name for name in TARGETS if name not in ("t4", "h100")])
@pytest.mark.parametrize(("work", "launches"), [(dense_launches, 11), (hybrid_launches, 20)])
def test_a_layer_takes_no_more_launches_than_on_an_h100(capfd, monkeypatch, target, work, launches):
    """Mosaic keeps the first architecture that a process compiles for."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert max(child.submit(work, target).result()) <= launches
    report, (major, minor) = "".join(capfd.readouterr()), TARGETS[target].capability
    assert set(re.findall(r"for 'sm_(\d+)", report)) == {f"{major}{minor}"}
    assert not spills(report)


def attention_variants(target):
    """With sinks, a bias and pictures, with heads of 512, and latent."""
    from jaxinfer.ops.pallas.backend import PallasKernels
    from jaxinfer.ops.pallas.tuning import Tuning

    ops, format = PallasKernels(tuning=Tuning.of(describe_target(target))), KV_FORMATS["bf16"]
    pages = Pages(np.zeros(3, "i"), np.zeros(2, "i"), np.zeros((2, 8), "i"))
    seeing, floats = pages._replace(ahead=np.zeros(128, "i")), partial(np.zeros, dtype="f")
    for dim, latent, kv_heads, where, added in [
        (64, 0, 1, pages, {"sinks": floats(8)}),
        (64, 0, 8, pages, {"bias": floats((8, 1024))}),
        (128, 0, 4, seeing, {}),
        (512, 0, 2, pages, {}),
        (288, 512, 1, pages, {}),
    ]:
        attend = partial(ops.paged_attention, params=AttentionParams(format, 0.1, latent=latent))
        q, block = floats((128, 8, 2 * dim if latent else dim)), format.block(kv_heads, dim)
        given = q, np.zeros((16, *block.shape), block.dtype), where, added
        program = compile_for(
            target, lambda *its, attend=attend: attend(*its[:3], **its[3]), *given
        )
        assert "mosaic_gpu" in program.as_text()


def widest_heads(target):
    """In every KV type, with a window and without."""
    from jaxinfer.ops.pallas.backend import PallasKernels
    from jaxinfer.ops.pallas.tuning import Tuning

    ops = PallasKernels(tuning=Tuning.of(describe_target(target)))
    pages = Pages(np.zeros(3, "i"), np.zeros(2, "i"), np.zeros((2, 8), "i"))
    for format, window in product(list(KV_FORMATS.values())[1:], [None, 100]):
        attend = partial(ops.paged_attention, params=AttentionParams(format, 0.1, window))
        block = format.block(2, 256)
        given = np.zeros((128, 12, 256), "f"), np.zeros((16, *block.shape), block.dtype), pages
        assert "mosaic_gpu" in compile_for(target, attend, *given).as_text()


@pytest.mark.exhaustive(when=lambda target, work: target != "h100" or work is widest_heads)
@pytest.mark.parametrize("target", ["h100", "a100", "rtx3090", "l4", "b200", "rtx5090"])
@pytest.mark.parametrize("work", [attention_variants, widest_heads])
def test_each_kind_of_attention_compiles(capfd, monkeypatch, target, work):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(work, target).result()
    assert not spills("".join(capfd.readouterr()))


def spills(report):
    return re.findall(r"properties for (\w+)\s.* ([1-9]\d*) bytes spill stores", report)


@pytest.mark.exhaustive(when=lambda target: target != "t4")
@pytest.mark.parametrize(("target", "tokens"), [("t4", 1), ("h100", 16), ("h100", 512)])
def test_the_reference_widens_a_few_weights_at_a_time_in_few_launches(target, tokens):
    def reference_step(layers):
        plan = plan_of("qwen3-8b", "int4", layers, target, kernels="reference")
        rows = min(tokens, plan.buckets.max_rows)
        return plan, dumped(lambda: Programs(plan).forward(Bucket(tokens, rows, rows)))

    (_, fewer), (plan, more) = map(reference_step, (2, 3))
    assert more.launches - fewer.launches <= 30
    temporaries = [dump.program.memory_analysis().temp_size_in_bytes for dump in (fewer, more)]
    assert temporaries[1] < 1.05 * temporaries[0]
    assert temporaries[1] < plan.device.memory - plan.weight_bytes - plan.kv.room
