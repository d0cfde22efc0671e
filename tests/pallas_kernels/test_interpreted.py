"""Whole models and the shape of the pipelines. tests/ops/ has each kernel's own cases."""

import dataclasses
import json
import threading
from functools import partial

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.device import find_device
from jaxinfer.ops import Attending, Pages
from jaxinfer.quant import NVFP4, Affine, Float8, Tensor
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.runtime.executables import ExecutableCache
from tests.support.interpreter import HAS_INTERPRETER, interpreting, needs_interpreter
from tests.support.matrices import arranged, random_matrix

pytestmark = needs_interpreter
if HAS_INTERPRETER:
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxinfer.ops.pallas.backend import PallasKernels
    from jaxinfer.ops.pallas.tuning import Tuning

TINY = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 128,
}


@pytest.fixture
def hopper(monkeypatch):
    """The CPU, posing as a very small Hopper GPU."""
    small = {"platform": "gpu", "compute_capability": "9.0", "multiprocessors": 1}
    device = dataclasses.replace(find_device(0), **small)
    monkeypatch.setattr(ExecutableCache, "_store", lambda *_: None)  # callbacks do not serialize
    monkeypatch.setattr("jaxinfer.assembly.find_faults", lambda *_: {})  # it has its own tests
    jax.clear_caches()
    with interpreting():
        yield device


def test_a_tiny_model_generates_through_the_kernels(hopper, tmp_path, monkeypatch):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    load = partial(
        jaxinfer.load, tmp_path / "tiny.json", model={"random_weights": True, "quantize": "nvfp4"}
    )
    engine = {"kv_dtype": "int8", "max_concurrency": 2, "prefill_chunk": 128}
    prompts = [list(range(62)), [7, 8, 9]]
    with load(engine=engine | {"precision": "exact"}) as llm:
        expected = [out.token_ids for out in llm.generate_batch(prompts, max_tokens=4)]
        logits = llm.logits(prompts[0])

    monkeypatch.setattr("jaxinfer.device.find_device", lambda *_: hopper)
    with load(engine=engine | {"kernels": "pallas"}) as llm:
        assert "Pallas matmul and attention" in repr(llm)
        assert [out.token_ids for out in llm.generate_batch(prompts, max_tokens=4)] == expected
        np.testing.assert_allclose(llm.logits(prompts[0]), logits, rtol=0, atol=0.02 * logits.max())


def test_the_interpreter_would_notice_a_race():
    def unordered(out):
        out[...] = jax.numpy.zeros(128)

    racy = plgpu.kernel(
        unordered, out_type=jax.ShapeDtypeStruct((128,), "f"), num_threads=2, thread_name="both"
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"), interpreting():
        racy().block_until_ready()


@pytest.fixture
def leads(hopper, monkeypatch):
    """`leads(copies)` holds each wgmma back until that many copies have begun, or fails."""
    issued, progress, seen = [], threading.Condition(), []
    copy, wgmma = gpu_callbacks.copy_gmem_to_smem, gpu_callbacks.wgmma

    def counted_copy(*arguments, **keywords):
        with progress:
            issued.append(None)
            progress.notify_all()
        return copy(*arguments, **keywords)

    def expect(copies):
        def waiting_wgmma(*arguments, **keywords):
            with progress:
                seen.append(progress.wait_for(lambda: len(issued) >= copies[len(seen)], 10))
            return wgmma(*arguments, **keywords)

        monkeypatch.setattr(gpu_callbacks, "wgmma", waiting_wgmma)
        return seen

    monkeypatch.setattr(gpu_callbacks, "copy_gmem_to_smem", counted_copy)
    return expect


def test_attention_copies_two_pages_ahead(leads):
    seen = leads([1 + min(page + 3, 7) for page in range(7) for _ in "kv"])  # the first is q's
    ops, how = PallasKernels(tuning=Tuning(1, blocks_each=1)), Attending(KV_FORMATS["bf16"], 1.0)
    x, arena = np.zeros((1, 1, 64), "f"), np.zeros((7, 1, 2, 64, 64), np.uint16)
    pages = Pages(np.int32([0, 1]), np.int32([7 * 64]), np.arange(7, dtype=np.int32)[None])
    jax.block_until_ready(jax.jit(partial(ops.attend, how=how))(x, x, x, arena, pages))
    assert seen == [True] * 14


@pytest.mark.parametrize("prefill", [False, True])
def test_matmul_copies_two_stages_ahead(leads, prefill):
    from jaxinfer.ops.pallas.words import codec_for
    from jaxinfer.pallas_kernels.matmul import packed_matmul

    tiling = dataclasses.replace(Tuning().matmul(256 if prefill else 1, 2, 6), tiles=1, splits=1)
    stages = [min(step + 3, 6 * tiling.steps) for step in range(6 * tiling.steps)]
    seen = leads([n + -(-n // tiling.steps) for n in stages])  # of x, and of their weights
    words = arranged(PallasKernels(), random_matrix(NVFP4(), (64, 6 * 256))[0]).parts["words"][:1]
    multiply = jax.jit(partial(packed_matmul, codec=codec_for(NVFP4()), tiling=tiling, experts=1))
    multiply(np.zeros((1, 6 * 256), "f2"), [words], np.int32([0])).block_until_ready()
    assert seen == [True] * len(stages)


def grids(jaxpr):
    for equation in jaxpr.eqns:
        for mesh in equation.params.get("meshes", []):
            yield int(np.prod(mesh.grid))
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from grids(inner)


@pytest.mark.parametrize(
    "format", [Float8(), NVFP4(), Affine(4, 32, 8, True)], ids=lambda f: f.name
)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([4096, 1024, 1024], 4096),
        ([1024], 4096),
        ([4096], 4096),
        ([12288] * 2, 4096),
        ([4096], 12288),
        ([151936], 4096),
    ],
)
def test_at_batch_one_each_matmul_of_qwen3_8b_fills_the_chip(format, rows, columns):
    ops = PallasKernels()
    weights = [Tensor(format, (n, columns), ops.layout(format, (n, columns))) for n in rows]
    traced = jax.make_jaxpr(ops.project)(np.zeros((1, columns), "f"), weights, np.int32(1))
    (blocks,) = grids(traced.jaxpr)
    assert blocks >= 132


def test_at_batch_one_attention_fills_the_chip():
    q, k = np.zeros((1, 32, 128), "f"), np.zeros((1, 8, 128), "f")
    arena = jax.ShapeDtypeStruct((128, 8, 2, 64, 128), np.uint16)
    pages = Pages(np.int32([0, 1]), np.int32([8192]), np.zeros((1, 128), np.int32))
    attend = partial(PallasKernels().attend, how=Attending(KV_FORMATS["bf16"], 1.0))
    (blocks,) = grids(jax.make_jaxpr(attend)(q, k, k, arena, pages).jaxpr)
    assert blocks >= 132
