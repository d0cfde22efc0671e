"""What whole steps launch, move and pad, as XLA compiles them for an H100. docs/reference/gpu.md
has the counts."""

import json
import math
import re
from functools import cache
from importlib.metadata import files

import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import describe_target
from jaxinfer.quant import NVFP4, Float8, Tensor
from jaxinfer.runtime.chunks import Bucket, Chunk
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from tests.conftest import ROOT
from tests.support.h100 import compile_for_h100, without_spills
from tests.support.thunks import dumped, needs_cuda_plugin

pytestmark = needs_cuda_plugin


def plan_of(name, weights, layers, target="h100", kernels="pallas", **changes):
    """FP8 weights come with FP8 activations and KV."""
    config = json.loads((ROOT / "configs" / "shapes" / f"{name}.json").read_text())
    bundle = random_bundle(name, config | {"num_hidden_layers": layers} | changes, weights)
    fp8 = {"activations": "fp8", "kv_dtype": "fp8"} if weights == "fp8" else {}
    if (device := describe_target(target)).capability < (8, 9):
        fp8.pop("activations", None)
    settings = Engine(max_concurrency=256, kernels=kernels, **fp8)
    return make_plan(bundle, settings, device)


@cache
def step(name, weights, layers, tokens, **changes):
    plan, rows = plan_of(name, weights, layers, **changes), min(tokens, 256)
    dump = dumped(lambda: Programs(plan).forward(Bucket(tokens, rows, rows)))
    assert not dump.misplaced
    assert dump.outermost == ["kCommandBuffer"]  # one CUDA graph
    return dump


def test_a_decode_step_of_qwen3_8b_is_one_graph():
    assert step("qwen3-8b", "fp8", 36, 1).launches <= 36 * 11 + 10


def test_a_slice_in_place_would_be_noticed():
    plan, slicing = plan_of("qwen3-8b", None, 1), {"xla_gpu_enable_dynamic_slice_fusion": True}
    assert dumped(lambda: Programs(plan).forward(Bucket(1, 1, 1)), **slicing).misplaced


@pytest.mark.exhaustive(when=lambda weights, tokens: (weights, tokens) == ("fp8", 256))
@pytest.mark.parametrize(
    ("weights", "tokens"), [(None, 4), (None, 2048), ("fp8", 256), ("fp8", 2048), ("nvfp4", 16)]
)
def test_a_dense_layer_takes_11_launches(weights, tokens):
    fewer, more = (step("qwen3-8b", weights, layers, tokens) for layers in (2, 3))
    assert more.launches - fewer.launches <= 11


@pytest.mark.exhaustive(when=lambda kind: kind == "full")
@pytest.mark.parametrize(("kind", "tokens"), [("full", 256), ("linear", 4)])
def test_a_layer_with_experts_takes_20_launches(kind, tokens):
    two = "linear_attention", "full_attention"
    fewer, more = (
        step("qwen3.6-35b-a3b", "nvfp4", len(kinds), tokens, layer_types=kinds)
        for kinds in (two, (*two, f"{kind}_attention"))
    )
    assert more.launches - fewer.launches <= 20


def traffic(program):
    """The bytes that launches write and read: of the matmul kernel's results, and of all but
    arguments such as weights and the KV pool."""
    entry = program.as_text().partition("\nENTRY")[2]
    sizes, is_product, totals = {}, {}, np.zeros(2)
    pattern = r"^\s+(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\(([^)]*)\)(.*)"
    for name, types, operation, operands, rest in re.findall(pattern, entry, re.MULTILINE):
        arrays = re.findall(r"[a-z]+(\d+)\w*\[([\d,]+)\]", types)
        each = [int(bits) // 8 * math.prod(map(int, shape.split(","))) for bits, shape in arrays]
        read = re.findall(r"%[\w.-]+", operands)
        is_view = operation in ("bitcast", "get-tuple-element", "tuple", "parameter")
        is_held = operation == "parameter" or (is_view and not sizes[read[0]])
        sizes[name] = 0 if is_held else sum(size for size in each if size < 2**29)
        is_product[name] = any(map(is_product.get, read)) if is_view else "packed_matmul" in rest
        for array in [] if is_view else [name, *read]:
            totals += sizes[array] * np.array([is_product[array], 1])
    return totals


def test_an_fp8_prefill_moves_its_results_once_and_in_16_bits():
    fewer, more = (traffic(step("qwen3-8b", "fp8", layers, 2048).program) for layers in (2, 3))
    results, everything = more - fewer
    assert 2 * 2048 * (6144 + 4096 + 24576 + 4096) * 2 <= results <= 0.4e9
    assert everything <= 0.75e9  # so nothing else widens them or turns them over


def test_a_step_above_128_tokens_is_padded_by_a_quarter_at_most():
    from jaxinfer.ops.pallas.tuning import Tuning
    from jaxinfer.pallas_kernels.matmul import Chunk as Columns

    buckets = plan_of("qwen3-8b", "fp8", 1).buckets
    for tokens in range(129, 2049):
        decoding = [[Chunk([0], 9, [], 1)] * tokens] * (tokens <= 256)
        for chunks in [[Chunk([0] * tokens, 0, [], 1)], *decoding]:
            padded = buckets.choose(chunks).tokens
            assert padded <= 1.25 * tokens
        for tiles in (64, 384):  # the kernel skips its blocks of padding
            block = Tuning().matmul(padded, tiles, 4096, Columns(128, 8192, False, 1, 2)).tokens
            assert tokens + -tokens % block <= 1.25 * tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize("weights", ["nvfp4", "fp8"])
def test_the_merge_of_96_heads_does_not_spill(capfd, weights):
    plan = plan_of("qwen3-8b", weights, 1, num_attention_heads=96)
    with without_spills(capfd):
        assert "merge_rows" in Programs(plan).forward(Bucket(512, 4, 4)).as_text()


def machine_code(format, tokens, capfd, monkeypatch):
    """The instructions of the matmul kernel's inner loop."""
    from jaxinfer.ops.pallas.backend import PallasKernels

    ops, shape = PallasKernels(), (24576, 4096)
    (tool,) = (path for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    monkeypatch.setenv("MOSAIC_GPU_CUDA_ROOT", str(tool.locate().parent.parent))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    weight, x = Tensor(format, shape, ops.layout(format, shape)), jnp.zeros((tokens, 4096))
    compile_for_h100(ops.project, x, [weight], np.int32(1))
    listing = "".join(capfd.readouterr())
    first, last = listing.index("GMMA"), listing.rindex("GMMA")
    jumps = re.compile(r"BRA `\((\S+)\) ;").finditer(listing, last)
    spans = ((listing.rfind(f"\n{jump[1]}:", 0, first), jump.end()) for jump in jumps)
    start, end = next(span for span in spans if span[0] >= 0)
    return re.findall(r"/\*[0-9a-f]+\*/\s+(.*?);", listing[start:end])


def test_nvfp4_decodes_256_columns_in_350_instructions(capfd, monkeypatch):
    loop = machine_code(NVFP4(), 1, capfd, monkeypatch)
    assert sum("HGMMA" in instruction for instruction in loop) == 256 // 16
    assert len(loop) <= 350


def test_declared_fp8_activations_prefill_on_the_fp8_tensor_cores(capfd, monkeypatch):
    loop = machine_code(Float8(fp8_inputs=True), 2048, capfd, monkeypatch)
    products = {instruction.split()[0] for instruction in loop if "GMMA" in instruction}
    assert products == {"QGMMA.64x256x32.F32.E4M3.E4M3"}
