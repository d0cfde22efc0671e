import json
import shutil

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer.checkpoint.bundle import Bundle, TensorInfo
from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import Device, find_device
from jaxinfer.quant import Affine, Floats
from jaxinfer.runtime.chunks import Bucket, Copy
from jaxinfer.runtime.kv_cache import KVCache
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.programs import Programs
from tests.support.oracle import random_ids

MIB = 2**20
CONFIG = {
    "model_type": "qwen2",
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 32768,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}
HYBRID = {"model_type": "qwen3_5_moe", "full_attention_interval": 3, "num_experts": 256}
HYBRID |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512}
HYBRID |= {"shared_expert_intermediate_size": 512}
PAGE_BYTES = 3 * 2 * 2 * 64 * 128 * 2


def plan(format=None, memory=16 * 2**30, **settings):
    """No weight is ever made."""
    bundle = random_bundle("big", CONFIG)
    tensors = {
        name: TensorInfo(format, info.shape) if format and len(info.shape) == 2 else info
        for name, info in bundle.tensors.items()
    }
    device = Device(find_device(0).handle, "cpu", "device", memory)
    return make_plan(Bundle(bundle.info, tensors, bundle.read_tensors), Engine(**settings), device)


@pytest.mark.exhaustive(when=lambda kernels, bucket: kernels == "reference" and bucket.tokens > 1)
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    "format", [Floats("bfloat16"), Affine(4, 32, 8, True)], ids=lambda f: f.name
)
@pytest.mark.parametrize("bucket", [Bucket(1, 1, 1), Bucket(32, 8, 8)], ids=str)
def test_temporaries_hold_neither_the_pool_nor_a_widened_weight(kernels, format, bucket):
    engine = {"kernels": kernels, "max_context": 8192}
    plans = [plan(format, **engine, context_capacity=size * MIB) for size in (64, 1024)]
    small, large = (Programs(p).forward(bucket).memory_analysis() for p in plans)
    assert large.alias_size_in_bytes == plans[1].kv.bytes > 1000 * MIB
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    one_wide_weight = 32768 * 2048 * 4
    assert large.temp_size_in_bytes < one_wide_weight / (16 if kernels == "cpu" else 3)


@pytest.mark.exhaustive(when=lambda kernels: kernels == "reference")
@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_nor_do_those_of_a_hybrid_with_experts(kernels):
    bundle = random_bundle("hybrid", CONFIG | HYBRID, "int4")
    settings = (
        Engine(kernels=kernels, max_context=8192, context_capacity=size * MIB)
        for size in (64, 1024)
    )
    plans = [make_plan(bundle, engine, find_device(0)) for engine in settings]
    small, large = (Programs(p).workspace_bytes(Bucket(1, 1, 1)) for p in plans)
    assert small == large < 256 * 512 * 2048 / 2  # which is one stack of experts, packed


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_page_is_copied_in_place(kernels):
    program = Programs(plan(kernels=kernels, context_capacity=1024 * MIB)).copy_block()
    assert program.memory_analysis().temp_size_in_bytes <= 2 * PAGE_BYTES


def test_a_block_of_many_arenas_goes_to_the_host_and_back_as_one_array():
    programs = Programs(plan(kernels="reference", context_capacity=2 * PAGE_BYTES))
    random = np.random.default_rng(0)
    before = [random.integers(2**16, size=a.shape, dtype=a.dtype) for a in programs.plan.kv.arrays]
    assert len(before) == 3
    assert len(programs.block_pages) == 1
    kv_caches = KVCache(programs)
    kv_caches.arrays = [jax.numpy.array(values) for values in before]
    kv_caches.copy([Copy(0, 2), Copy(1, 0)])
    kv_caches.copy([Copy(2, 1)])
    for after, values in zip(kv_caches.arrays, before, strict=True):
        np.testing.assert_array_equal(after, values[::-1])


def test_an_automatic_pool_is_capped_by_what_requests_can_use():
    assert plan(max_concurrency=3, max_context=100).kv.bytes == 3 * 2 * PAGE_BYTES


def test_headroom_comes_out_of_an_automatic_pool():
    none, some = (plan(max_concurrency=512, memory_headroom=n * MIB) for n in (0, 2048))
    assert none.kv.bytes - some.kv.bytes == pytest.approx(1024 * MIB, abs=PAGE_BYTES)


@pytest.mark.parametrize(("trained", "context"), [(4096, 4096), (32768, 32768), (2**20, 65536)])
def test_the_default_context_is_the_trained_one_up_to_a_limit(trained, context):
    bundle = random_bundle("long", CONFIG | {"max_position_embeddings": trained})
    device = Device(find_device(0).handle, "cpu", "device", 16 * 2**30)
    assert make_plan(bundle, Engine(), device).max_context == context


def test_a_small_pool_lowers_a_default_context_aloud_and_refuses_a_chosen_one(caplog):
    assert plan(context_capacity=10 * PAGE_BYTES).max_context == 640
    assert "max_context is lowered to 640" in caplog.text
    with pytest.raises(jaxinfer.Error, match=r"context of 641 tokens .* holds 640"):
        plan(context_capacity=10 * PAGE_BYTES, max_context=641)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": 2**30}, "1 GiB of memory, too little"),
        ({"context_capacity": 2**34}, "context_capacity of 16 GiB"),
        ({"max_context": 40_000}, "trained for 32768"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(settings, message):
    with pytest.raises(jaxinfer.Error, match=message):
        plan(**settings)


def answer(model, **engine):
    with jaxinfer.load(model, engine=engine) as llm:
        return llm.generate(random_ids(40), max_tokens=5, temperature=1, seed=1).token_ids


@pytest.fixture
def executables(tiny, cold_cache):
    return answer(tiny), cold_cache / "executables"


def test_a_warm_start_neither_traces_nor_compiles(tiny, executables, compiler_work):
    jax.clear_caches()
    assert answer(tiny) == executables[0]
    assert not compiler_work
    answer(tiny, precision="exact")
    assert compiler_work


def test_chosen_buckets_are_prepared_with_their_sampling_and_each_program_once(
    tiny, cold_cache, caplog, compiler_work
):
    with jaxinfer.load(tiny, logging={"level": "debug"}) as llm:
        plan = llm._processor.plan
        decode, prefill = plan.buckets.decoding()[0], plan.buckets.generating()[-1]
        Programs(plan).prepare([decode, decode, prefill])
        assert caplog.text.count(f"Compiled {decode} ") == 1
        assert "Compiled decode x4" not in caplog.text
        compiler_work.clear()
        llm.generate(random_ids(prefill.tokens - 3), max_tokens=3, temperature=1, logprobs=True)
    assert not compiler_work


def test_a_damaged_executable_is_compiled_again(tiny, executables, caplog):
    for path in executables[1].iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert answer(tiny) == executables[0]
    assert "it is damaged" in caplog.text


def test_executables_that_others_could_write_are_not_loaded(tiny, executables, caplog):
    executables[1].chmod(0o777)
    assert answer(tiny) == executables[0]
    assert "another user could have written it" in caplog.text


def test_a_source_that_changes_is_converted_and_compiled_anew(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    before = answer(folder)
    config = json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 10.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert answer(folder) != before


def test_gpu_timing_reports_each_bucket(tiny, caplog):
    with jaxinfer.load(tiny, observability={"gpu_timing": True}) as llm:
        llm.generate(random_ids(100), max_tokens=5, ignore_eos=True)
    assert "prefill 128: 1 steps, median" in caplog.text
    assert "decode x1: " in caplog.text
