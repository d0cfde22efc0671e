"""Whole models and the shape of the pipelines. tests/ops/ has each kernel's own cases."""

import dataclasses
import json
import threading
from functools import partial

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.ops import AttentionParams, Pages
from jaxinfer.platform.device import find_device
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
    monkeypatch.setattr(
        "jaxinfer.loader.planning.find_faults", lambda *_: {}
    )  # it has its own tests
    jax.clear_caches()
    with interpreting():
        yield device


@pytest.mark.exhaustive(when=lambda capability: capability == "12.0")
@pytest.mark.parametrize("capability", ["9.0", "8.6", "12.0"])
def test_a_tiny_model_generates_through_the_kernels(hopper, tmp_path, monkeypatch, capability):
    gpu = dataclasses.replace(hopper, compute_capability=capability)
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    load = partial(
        jaxinfer.load, tmp_path / "tiny.json", model={"random_weights": True, "quantize": "nvfp4"}
    )
    engine = {"kv_dtype": "int8", "max_concurrency": 2, "prefill_chunk": 128}
    prompts = [list(range(62)), [7, 8, 9]]
    with load(engine=engine | {"precision": "exact"}) as llm:
        expected = [out.token_ids for out in llm.generate_batch(prompts, max_tokens=4)]
        logits = llm.logits(prompts[0])

    monkeypatch.setattr("jaxinfer.platform.device.find_device", lambda *_: gpu)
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
    seen = leads([min(page + 3, 7) for page in range(7) for _ in "kv"])
    ops, how = (
        PallasKernels(tuning=Tuning(1, blocks_each=1)),
        AttentionParams(KV_FORMATS["bf16"], 1.0),
    )
    x, kv_cache = np.zeros((1, 1, 64), "f"), np.zeros((7, 1, 2, 64, 64), np.uint16)
    pages = Pages(np.int32([0, 1]), np.int32([7 * 64]), np.arange(7, dtype=np.int32)[None])
    jax.block_until_ready(jax.jit(partial(ops.paged_attention, params=how))(x, kv_cache, pages))
    assert seen == [True] * 14


@pytest.mark.parametrize("prefill", [False, True])
def test_matmul_copies_two_stages_ahead(leads, prefill):
    from jaxinfer.ops.pallas.words import codec_for
    from jaxinfer.pallas_kernels.matmul import Chunk, Inputs, Matmul, Tiles

    parts = arranged(PallasKernels(), random_matrix(NVFP4(), (64, 6 * 256))[0]).parts
    weights = {name: part[:1] for name, part in parts.items()}
    x = np.zeros((64 if prefill else 8, 6 * 256), "f2")
    tiling = Tuning(1).matmul(len(x), 2, x.shape[1], Chunk.of(weights, x.dtype, np.dtype("f")))
    stages = [min(step + 3, 6 * tiling.steps) for step in range(6 * tiling.steps)]
    seen = leads([n + -(-n // tiling.steps) for n in stages])  # of x, and of their weights
    kernel = Matmul(
        Tuning().gpu,
        codec_for(NVFP4(), Tuning().gpu),
        dataclasses.replace(tiling, tiles=1),
        1,
        1,
        "float32",
    )
    multiply = jax.jit(partial(kernel, tokens=len(x)))
    multiply(Inputs(x, None), [weights], Tiles(np.int32([1]))).block_until_ready()
    assert seen == [True] * len(stages)


def meshes(jaxpr):
    for equation in jaxpr.eqns:
        yield from equation.params.get("meshes", [])
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from meshes(inner)


@pytest.mark.parametrize(
    "format", [Float8(), NVFP4(), Affine(4, 32, 8, True)], ids=lambda f: f.name
)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([4096, 1024, 1024], 4096),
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
    (mesh,) = meshes(traced.jaxpr)
    assert np.prod(mesh.grid) * (mesh.num_threads - 1) >= 132  # warpgroups that multiply


@pytest.mark.parametrize(
    ("lengths", "splits"),
    [
        ([8192], [33]),  # of 8 KV heads each, so two blocks for each multiprocessor
        ([100], [1]),
        ([2000] * 64, [1] * 64),
        ([64 * 999] + [64] * 63, [31] + [1] * 63),
    ],
)
def test_attention_is_split_by_the_real_lengths(lengths, splits):
    from jaxinfer.ops.pallas.splits import Splits
    from jaxinfer.pallas_kernels.attention import Split

    real = np.pad(lengths, (0, 64 - len(lengths)))  # in a bucket of 64
    pages = Pages(np.arange(65).clip(max=len(lengths)), jax.numpy.asarray(real), None)
    cut = Splits.cut(
        jax.tree.map(jax.numpy.asarray, pages), 64, 32, 4, AttentionParams(None, 1), Tuning()
    )
    work = Split(*np.asarray(cut.work))
    assert np.bincount(work.row[work.pages > 0]).tolist() == splits
    for row, length in enumerate(lengths):
        own = zip(work.page[work.row == row], work.pages[work.row == row], strict=True)
        read = [page for first, count in own for page in range(first, first + count)]
        assert read == list(range(-(-length // 64)))
