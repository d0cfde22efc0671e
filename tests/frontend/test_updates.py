"""New weights for a running model. Expected values are transformers' and PEFT's."""

import asyncio
import gc
import shutil
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

import jaxinfer
from tests.support.adapters import save_adapter
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import HYBRIDS, save_tiny

IDS = random_ids(70)
EXACT = {"precision": "exact"}
GREEDY = {"temperature": 0, "ignore_eos": True}
Q, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


def arrays_of(folder):
    return load_file(folder / "model.safetensors")


def trained(folder, out, only=None):
    """A copy in which all weights have moved, or just some."""
    random, weights = np.random.default_rng(1), arrays_of(folder)
    moved = {
        name: (x + 0.3 * x.std() * random.standard_normal(x.shape)).astype(x.dtype)
        for name, x in weights.items()
        if name in (only or weights)
    }
    save_file(weights | moved, shutil.copytree(folder, out) / "model.safetensors", {"format": "pt"})
    return moved


def assert_matches(llm, oracle, **options):
    np.testing.assert_allclose(llm.logits(IDS, **options), oracle_logits(oracle, IDS), atol=1e-3)


@pytest.fixture(scope="module")
def later(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("later") / "model"
    trained(tiny, folder)
    return folder


@pytest.fixture
def own(tiny):
    with jaxinfer.load(tiny, engine=EXACT) as loaded:
        yield loaded


def test_an_update_neither_compiles_nor_writes_nor_keeps_a_prefix(
    own, tiny, later, cache, compiler_work
):
    own.generate(IDS, max_tokens=9, **GREEDY)
    own.logits(IDS)
    weights = jax.device_put(arrays_of(later))
    files = {path: path.stat().st_mtime_ns for path in cache.glob("packed/*/*")}
    compiler_work.clear()
    own.update_weights(weights)
    assert not compiler_work
    for array in weights.values():
        array.delete()  # as a trainer's next step does
    reply = own.generate(IDS, max_tokens=9, **GREEDY)
    assert reply.usage.cached_tokens == 0
    assert reply.token_ids == oracle_greedy(load_oracle(later), IDS, 9)
    assert_matches(own, load_oracle(later))
    assert files and files == {path: path.stat().st_mtime_ns for path in files}
    with jaxinfer.load(tiny, engine=EXACT) as anew:
        assert_matches(anew, load_oracle(tiny))


@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "pp": 2}, {"dp": 2}], ids=str)
@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.exhaustive(when=lambda parallel, kernels: "dp" in parallel and kernels != "auto")
def test_some_sharded_arrays_survive_a_sleep(tiny, tmp_path, kernels, parallel):
    """The reference packs on the device, as a GPU's kernels do."""
    names = [Q, NORM, "model.layers.1.mlp.down_proj.weight", "model.layers.1.mlp.up_proj.weight"]
    mesh = jax.make_mesh((4,), ("x",))
    moved = trained(tiny, tmp_path / "model", names)
    moved = jax.device_put(moved, NamedSharding(mesh, PartitionSpec("x")))
    settings = {"engine": EXACT | {"kernels": kernels}, "distributed": {"parallel": parallel}}
    with jaxinfer.load(tiny, **settings) as llm, jax.set_mesh(mesh):
        llm.update_weights({name: moved[name] for name in names[:2]})
        llm.sleep()
        llm.update_weights({name: moved[name] for name in names[2:]})
        for array in moved.values():
            array.delete()
        llm.wake()
        oracle = load_oracle(tmp_path / "model")
        assert_matches(llm, oracle)
        replies = llm.generate_batch([IDS, IDS[:9]], max_tokens=1, **GREEDY)
        assert replies[1].token_ids == oracle_greedy(oracle, IDS[:9], 1)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_moe", "qwen3_moe", "gemma3", "phi3"])
@pytest.mark.exhaustive(when=lambda family, kernels: family != "qwen3_5_moe" or kernels == "auto")
def test_weights_that_files_store_otherwise(tmp_path, family, kernels):
    kind, config = HYBRIDS.get(family, (family, {}))
    trained(first := save_tiny(tmp_path / "first", kind, **config), tmp_path / "model")
    oracle = load_oracle(tmp_path / "model")
    with jaxinfer.load(first, engine=EXACT | {"kernels": kernels}) as llm:
        llm.update_weights(arrays_of(tmp_path / "model"))
        assert_matches(llm, oracle)
        llm.update_weights({n: x.numpy() for n, x in load_oracle(first).state_dict().items()})
        assert_matches(llm, load_oracle(first))


@pytest.mark.parametrize("packing", ["int4", "int8", "fp8", "nvfp4"])
@pytest.mark.exhaustive(when=lambda packing: packing != "int4")
def test_a_quantized_model_packs_them_as_a_conversion_does(tiny, later, packing):
    with jaxinfer.load(tiny, model={"quantize": packing}) as llm:
        llm.update_weights(arrays_of(later))
        with jaxinfer.load(later, model={"quantize": packing}) as converted:
            np.testing.assert_array_equal(llm.logits(IDS), converted.logits(IDS))


def deleted():
    (array := jnp.ones(64)).delete()
    return array


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model.layers.2.mlp.up_proj.weight": np.ones((96, 64))}, "does not use, such as model.l"),
        ({NORM: np.ones(65)}, r"model.norm.weight has shape \(65,\)"),
        ({NORM: np.ones(64, int)}, "model.norm.weight is int64"),
        ({NORM: torch.ones(64)}, "model.norm.weight is a Tensor"),
        ({NORM: None}, "model.norm.weight is a NoneType"),
        ({NORM: deleted}, "model.norm.weight has been deleted"),
        ({NORM: np.ones(64), "model": {"norm.weight": np.ones(64)}}, "has model.norm.weight twice"),
        ({NORM: np.ones(64), "norm.weight": np.ones(64)}, "one weight twice"),
        ({Q.replace("weight", "lora_A.weight"): np.ones((4, 64))}, "with adapter="),
    ],
)
def test_a_mistake_changes_nothing(llm, wrong, message):
    before, wrong = llm.logits(IDS), {n: x() if x is deleted else x for n, x in wrong.items()}
    with pytest.raises(jaxinfer.Error, match=message):
        llm.update_weights({Q: np.zeros((64, 64))} | wrong)
    np.testing.assert_array_equal(llm.logits(IDS), before)


@pytest.mark.parametrize("wrong", [{}, 3, "weights", np.ones(3), [np.ones(3)]], ids=repr)
def test_it_takes_only_named_arrays(llm, wrong):
    with pytest.raises(jaxinfer.Error, match="weights"):
        llm.update_weights(wrong)


def test_a_tied_head_must_stay_tied(tmp_path):
    folder = save_tiny(tmp_path / "tied", "llama", tie_word_embeddings=True)
    table = arrays_of(folder)["model.embed_tokens.weight"]
    with jaxinfer.load(folder) as llm, pytest.raises(jaxinfer.Error, match="ties the two"):
        llm.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": 2 * table})


def test_no_request_mixes_two_versions(own, tiny, later):
    versions = [arrays_of(later), arrays_of(tiny)]
    expected = [oracle_greedy(load_oracle(f), IDS, 40, eos_token_id=None) for f in (later, tiny)]
    seen, is_over = [], threading.Event()

    def ask():
        while not is_over.is_set():
            replies = own.generate_batch([IDS] * 3, max_tokens=40, **GREEDY)
            seen.append([reply.token_ids for reply in replies])

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + 120
    for turn in range(10):
        own.update_weights(versions[turn % 2])
        count = len(seen)
        while len(seen) < count + 4 and time.monotonic() < deadline:
            time.sleep(0.001)
    is_over.set()
    for thread in threads:
        thread.join()
    assert {str(call) for call in seen} == {str([its] * 3) for its in expected}


def test_requests_that_wait_for_an_update_can_be_cancelled_or_closed(own, later):
    engine, long = own._processor.engine, {"max_tokens": 400, "n": 64, "ignore_eos": True}

    async def run():
        running = asyncio.create_task(own.agenerate(IDS, **long))
        while not engine.counters.generated_tokens:
            await asyncio.sleep(0.001)
        update = asyncio.create_task(asyncio.to_thread(own.update_weights, arrays_of(later)))
        while not engine._pending:
            await asyncio.sleep(0.001)
        cancelled, waiting = (asyncio.create_task(own.agenerate(IDS)) for _ in range(2))
        await asyncio.sleep(0.05)
        cancelled.cancel()
        own.close()
        return await asyncio.gather(running, update, waiting, return_exceptions=True)

    assert list(map(str, asyncio.run(run()))) == ["the model has been closed"] * 3


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_an_adapter_comes_from_arrays_whole_or_in_part(tiny, tmp_path, kernels):
    first, second = (
        save_adapter(tiny, tmp_path / str(n), n, lora_alpha=2, use_rslora=True) for n in (0, 1)
    )
    halves = [load_file(tmp_path / str(n) / "adapter_model.safetensors") for n in (0, 1)]
    with jaxinfer.load(tiny, engine=EXACT | {"max_adapters": 1, "kernels": kernels}) as llm:
        with pytest.raises(jaxinfer.Error, match="needs lora_alpha"):
            llm.update_weights(halves[0], adapter="a")
        llm.update_weights(
            jax.device_put(halves[0]), adapter="a", lora_alpha=np.float32(4)
        )  # 2 / 4**0.5
        assert_matches(llm, first, adapter="a")
        assert_matches(llm, load_oracle(tiny))
        llm.unload_adapter("a")
        llm.load_adapter("a", tmp_path / "0")
        llm.generate(IDS, adapter="a", max_tokens=1)
        some = {n: x for n, x in halves[1].items() if "mlp" in n}
        with pytest.raises(jaxinfer.Error, match="has a lora_alpha of 2"):
            llm.update_weights(some, adapter="a", lora_alpha=4)
        llm.update_weights(some, adapter="a", lora_alpha=2)
        first.load_state_dict({n: x for n, x in second.state_dict().items() if "mlp" in n}, False)
        assert llm.generate(IDS, adapter="a", max_tokens=1).usage.cached_tokens == 0
        assert_matches(llm, first, adapter="a")


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_sleep_frees_the_pool_and_needs_no_file(own, tiny, monkeypatch):
    own.generate(IDS, max_tokens=4)
    plan, awake = own._processor.plan, live_bytes()
    monkeypatch.setattr(type(plan), "load_weights", None)
    for _ in range(2):
        own.sleep()
    assert awake - live_bytes() >= plan.kv.bytes
    with pytest.raises(jaxinfer.Error, match="asleep: call wake"):
        own.generate(IDS)
    for _ in range(2):
        own.wake()
    reply = own.generate(IDS, max_tokens=4, **GREEDY)
    assert reply.token_ids == oracle_greedy(load_oracle(tiny), IDS, 4)


def test_a_folder_needs_no_weights_and_the_arrays_are_let_go(tiny_copy, later):
    (tiny_copy / "model.safetensors").unlink()
    flat, nested = arrays_of(later), {}
    for name, array in flat.items():
        *path, leaf, branch = *name.split("."), nested
        for key in path:
            branch = branch.setdefault(int(key) if key.isdigit() else key, {})
        branch[leaf] = array
    with pytest.raises(jaxinfer.Error, match=r"`weights` lacks the tensor model\.embed_tokens"):
        jaxinfer.load(tiny_copy, weights={Q: flat[Q]})
    with jaxinfer.load(tiny_copy, weights=nested, engine=EXACT | {"kernels": "reference"}) as llm:
        flat[Q][...], held = 0, weakref.ref(flat[Q])
        del flat, nested, branch, array
        gc.collect()
        assert held() is None
        llm.sleep()
        llm.wake()
        assert_matches(llm, load_oracle(later))
