"""Each way to spread a model, on virtual devices, against one device."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxinfer
from jaxinfer.cli.arguments import Source
from jaxinfer.distributed.topology import topology_of
from jaxinfer.loader.deployment import devices_for
from jaxinfer.loader.models import TextModel
from jaxinfer.loader.planning import plan_for
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.programs import Programs
from jaxinfer.spec_decode.runner import SpeculativeRunner
from tests.support import drafters
from tests.support.adapters import save_adapter
from tests.support.gguf_files import Type, llama_quantize, save_gguf
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, OTHERS, save_tiny

pytestmark = pytest.mark.usefixtures("hasty")

ENGINE = {"precision": "exact", "prefill_chunk": 128, "max_concurrency": 4, "max_context": 256}
GREEDY = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}
IDS = random_ids(150)
PROMPTS = [random_ids(n, seed=n) for n in (70, 5, 90)]
NINE_AND_THREE = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}
MODELS = HYBRIDS | FLAGSHIPS | OTHERS
MODELS |= {
    "llama": (
        "llama",
        NINE_AND_THREE | {"hidden_size": 72, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", {"num_attention_heads": 6, "hidden_size": 96, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
}


def save(folder, name, **changes):
    return save_tiny(folder, MODELS[name][0], **MODELS[name][1] | changes)


def spread(model, parallel, engine=None, **sections):
    distributed, engine = {"parallel": parallel}, ENGINE | (engine or {})
    return jaxinfer.load(model, engine=engine, distributed=distributed, **sections)


def named(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


def greedy(oracle, prompts):
    return [oracle_greedy(oracle, prompt, 12, eos_token_id=None) for prompt in prompts]


exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "parallel", "engine"),
    [
        ("llama", {"tp": 2}, {}),
        ("llama", {"tp": 2, "pp": 2}, {"kernels": "reference"}),
        ("llama", {"tp": 2, "dp": 2}, {}),
        ("qwen2", {"tp": 4}, {}),
        ("gpt2", {"tp": 4, "adp": 2}, {}),
        ("gemma3", {"adp": 2, "pp": 2}, {}),
        ("lfm2", {"tp": 3}, {}),
        exhaustive("lfm2", {"adp": 2}, {"kernels": "reference"}),
        ("qwen3_5", {"tp": 4}, {}),
        ("qwen3_5", {"pp": 3}, {}),
        ("qwen3_5_moe", {"tp": 4, "ep": 2, "adp": 2}, {}),
        ("qwen3_moe", {"tp": 2, "pp": 2}, {}),
        exhaustive("qwen3_moe", {"ep": 3}, {"kernels": "reference"}),
        exhaustive("qwen4_exp", {}, {}),
        ("qwen4_exp", {"tp": 2, "ep": 2, "pp": 2}, {}),
        ("qwen4_exp", {}, {"kernels": "reference", "host_experts": 2}),
        exhaustive("qwen3_moe", {"ep": 2, "pp": 2}, {"kernels": "reference", "host_experts": 1}),
        exhaustive("glm5_next", {}, {}),
        ("glm5_next", {"tp": 4, "adp": 2}, {}),
        exhaustive("glm5_next", {"adp": 2, "pp": 2}, {"kernels": "reference"}),
        exhaustive("gemma4", {}, {}),
        ("gemma4", {"tp": 4, "adp": 2}, {}),
        ("gpt_oss", {"tp": 4, "ep": 2}, {}),
        ("gpt_oss", {"adp": 2}, {"kernels": "reference", "host_experts": 2}),
        exhaustive("deepseek_v3", {"tp": 4, "adp": 2}, {}),
        ("granitemoehybrid", {"tp": 4, "adp": 2}, {}),
        exhaustive("nemotron_h", {"tp": 2, "pp": 2}, {}),
        exhaustive("nemotron_h", {"tp": 4}, {}),
        exhaustive("minimax_m2", {"tp": 4}, {}),
        exhaustive("olmo3", {"tp": 4, "adp": 2}, {}),
    ],
    ids=named,
)
def test_logits_replies_and_the_next_turn(tmp_path, name, parallel, engine):
    oracle = load_oracle(model := save(tmp_path, name))
    with spread(model, parallel, engine) as llm:
        np.testing.assert_allclose(llm.logits(IDS), oracle_logits(oracle, IDS), rtol=0, atol=1e-3)
        prompts = PROMPTS
        for _ in range(2):
            outs = llm.generate_batch(prompts, **GREEDY)
            assert [out.token_ids for out in outs] == greedy(oracle, prompts)
            prompts = [[*p, *out.token_ids, 3] for p, out in zip(prompts, outs, strict=True)]
        assert [out.usage.cached_tokens for out in outs[::2]] == [81, 101]
        assert all(s.pool.free < s.pool.size for s in llm._processor.engine.schedulers)


WIDE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 2}
WIDE_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 8}


@pytest.mark.parametrize(
    ("name", "changes", "packing", "parallel"),
    [
        ("qwen2", WIDE | {"num_attention_heads": 12}, "Q4_K_M", {"tp": 2, "pp": 2}),
        ("qwen3_5", WIDE | WIDE_HYBRID, "Q8_0", {"tp": 2}),  # with shuffled columns
        ("qwen3_moe", {"moe_intermediate_size": 96}, "nvfp4", {"tp": 4, "ep": 2}),
        ("qwen2", {}, "fp8", {"tp": 4, "adp": 2}),
        ("glm5_next", {"moe_intermediate_size": 1024}, "nvfp4", {"tp": 2, "adp": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_packed_weights(tmp_path, name, changes, packing, parallel):
    model, how = save(tmp_path / "model", name, **changes), {"quantize": packing}
    if packing == "Q8_0":
        model, how = save_gguf(model, tmp_path / "a.gguf", Type.Q8_0), {}
    elif packing == "Q4_K_M":
        wide = save_gguf(model, tmp_path / "wide.gguf")
        model, how = llama_quantize(wide, tmp_path / "a.gguf", packing), {}
    with jaxinfer.api.LLM(processor(model, how, {})) as one:
        expected, whole = one.logits(IDS), one._processor.plan.weight_bytes
    with jaxinfer.api.LLM(processor(model, how, parallel)) as llm:
        np.testing.assert_allclose(llm.logits(IDS), expected, rtol=0, atol=1e-3)
        assert llm._processor.plan.weight_bytes < 0.7 * whole


def settings_of(model, how, parallel, **engine):
    flags = {"model": how, "engine": ENGINE | engine, "distributed": {"parallel": parallel}}
    return Source(str(model)).settings(flags)


def processor(*given):
    return TextModel(settings_of(*given), compile_all=False)


@pytest.mark.exhaustive(when=lambda name: name == "qwen3_5")
@pytest.mark.parametrize(
    ("name", "backend", "parallel"),
    [
        ("qwen3_5", "mtp", {"adp": 2, "pp": 2}),
        ("gemma3", "dflash2", {"tp": 2, "pp": 2}),
        ("lfm2", "draft", {"tp": 2, "adp": 2}),
    ],
    ids=named,
)
def test_speculation_drafts_as_on_one_device(tmp_path, monkeypatch, name, backend, parallel):
    model, asked = save(tmp_path / "model", name), {"backend": backend, "draft_tokens": 3}
    if backend == "mtp":
        drafters.Mtp(model)
    elif backend == "draft":
        asked["model"] = model
    else:
        drafters.DFlash(model, asked.setdefault("model", tmp_path / "drafter"), second=True)
    drafts, usual = [], SpeculativeRunner.drafts

    def noting(*given):
        drafts.append(usual(*given))
        return drafts[-1]

    def run(parallel):
        drafts.clear()
        with spread(model, parallel, speculative=asked) as llm:
            outs = [llm.generate(prompt, **GREEDY) for prompt in PROMPTS[:2]]  # in two adp groups
        return [out.token_ids for out in outs], [each for (each,) in drafts if each]

    monkeypatch.setattr(SpeculativeRunner, "drafts", noting)
    replies, proposed = run(parallel)
    assert replies == greedy(load_oracle(model), PROMPTS[:2])
    assert proposed == run({})[1] != []


def test_an_adapter(tmp_path):
    peft = save_adapter(model := save(tmp_path / "model", "qwen3_5"), tmp_path / "lora")
    with spread(model, {"tp": 2, "dp": 2}, adapters={"a": tmp_path / "lora"}) as llm:
        for ids in (IDS, IDS[::-1]):  # one on each replica
            expected = oracle_logits(peft, ids)
            np.testing.assert_allclose(llm.logits(ids, adapter="a"), expected, rtol=0, atol=1e-3)


def test_lanes_pause_to_the_host_and_fork_beams_without_touching_each_other(tmp_path):
    oracle = load_oracle(model := save(tmp_path, "qwen2"))
    prompts = [random_ids(120, seed=n) for n in range(6)]
    tight = {"context_capacity": 4 * 2 * 2 * 2 * 64 * 16 * 4}
    with spread(model, {"adp": 2}, tight, context_cache={"host_capacity": "8MiB"}) as llm:
        for _ in range(2):
            outs = llm.generate_batch(prompts, **GREEDY)
            assert [out.token_ids for out in outs] == greedy(oracle, prompts)
        assert all(s.prefix_cache.tiers.restored for s in llm._processor.engine.schedulers)
        beams = llm.generate_batch(PROMPTS[:2], max_tokens=5, num_beams=3)
    assert [out.token_ids for out in beams] == [
        oracle_greedy(oracle, prompt, 5, num_beams=3) for prompt in PROMPTS[:2]
    ]


@pytest.mark.parametrize("parallel", [{"tp": 2, "pp": 2}, {"adp": 2}], ids=named)
def test_no_step_copies_its_pool(tmp_path, parallel):
    model, temporary = save(tmp_path, "qwen3_5"), []
    for capacity in ("32MiB", "256MiB"):
        settings = settings_of(model, {}, parallel, context_capacity=capacity)
        plan = plan_for(settings, device=devices_for(topology_of(settings))[0])
        temporary.append(Programs(plan).workspace_bytes(Bucket(1, 1, 1)))
    assert temporary[0] == temporary[1] < 2**20


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def test_a_rank_reads_only_its_part_of_the_checkpoint(smollm):
    plan = plan_for(settings_of(smollm, {}, {"tp": 2}))
    whole, before = sum(tensor.bytes for tensor in plan.bundle.tensors.values()), bytes_read()
    for _ in plan.sharding.read(1):
        pass
    assert 0.4 < (bytes_read() - before) / whole < 0.55


@pytest.mark.parametrize(
    ("parallel", "message"),
    [({"ep": 2}, "ep is 2, but tiny has 0 experts"), ({"pp": 3}, "pp is 3, but tiny has 2 layers")],
)
def test_a_model_that_cannot_be_cut_that_way(tiny, parallel, message):
    with pytest.raises(jaxinfer.Error, match=message):
        spread(tiny, parallel)
