"""Each drafter's logits and tokens, in rounds after none, some and all drafts were accepted."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import jaxinfer
from tests.support import drafters
from tests.support.oracle import load_oracle, oracle_greedy, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, byte_tokenizer, edit_json, save_tiny

pytestmark = pytest.mark.usefixtures("hasty")

ENGINE = {"precision": "exact", "prefill_chunk": 128, "max_concurrency": 2, "max_context": 256}
GREEDY = {"max_tokens": 24, "ignore_eos": True, "temperature": 0}
PROMPTS = [random_ids(50), random_ids(175, seed=1)]  # the first replies while the second is read


def save(folder, name, **changes):
    family, config = (HYBRIDS | FLAGSHIPS).get(name, (name, {}))
    return save_tiny(folder, family, **config | changes)


def reference_for(backend, target, folder, **changes):
    if backend == "mtp":
        has_streams = "qwen4_exp" in (target / "config.json").read_text()
        return (drafters.StreamMtp if has_streams else drafters.Mtp)(target)
    if backend == "draft":
        return drafters.Smaller(save(folder, **changes))
    if changes.pop("by_transformers", False):
        return drafters.TransformersDFlash(target, folder)
    return drafters.DFlash(target, folder, second=backend == "dflash2", **changes)


def generate(coach, target, speculative, prompts=PROMPTS, **engine):
    oracle = load_oracle(target)
    replies = [oracle_greedy(oracle, prompt, 24, eos_token_id=None) for prompt in prompts]
    coach.texts = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    with jaxinfer.load(target, engine=ENGINE | engine, speculative=speculative) as llm:
        outs = llm.generate_batch(prompts, **GREEDY)
        outs.append(llm.generate(prompts[-1], **GREEDY))
    assert [out.token_ids for out in outs] == [*replies, replies[-1]]
    assert all(5 < out.timings.accepted_tokens < out.timings.drafted_tokens for out in outs)
    return outs


CASES = {
    "mtp": ("qwen3_5", "mtp", {}, {}),
    "mtp with experts, on plain XLA": ("qwen3_5_moe", "mtp", {}, {"kernels": "reference"}),
    "mtp on streams, with an index": ("qwen4_exp", "mtp", {}, {}),
    "shared KV for latent attention": (
        "glm5_next",
        "draft",
        {"name": "gemma4", "final_logit_softcapping": None},
        {},
    ),
    "dflash with a causal window": ("llama", "dflash", {}, {}),
    "dflash as transformers has it": ("gemma3", "dflash", {"by_transformers": True}, {}),
    "dflash2": ("qwen3_5", "dflash2", {"is_causal": False}, {}),
    "dflash2 on plain XLA": ("llama", "dflash2", {"is_causal": False}, {"kernels": "reference"}),
    "a dense model for a hybrid": ("lfm2", "draft", {"name": "qwen2", "hidden_size": 32}, {}),
    "a hybrid for a dense model": ("llama", "draft", {"name": "qwen3_5"}, {}),
}


@pytest.mark.exhaustive(
    when=lambda family, engine: family == "glm5_next" or engine.get("kernels") == "reference"
)
@pytest.mark.parametrize(("family", "backend", "changes", "engine"), CASES.values(), ids=CASES)
def test_drafts_match_their_reference(coach, tmp_path, family, backend, changes, engine):
    target = save(tmp_path / "target", family)
    reference = reference_for(backend, target, tmp_path / "drafter", **changes)
    companion = {} if backend == "mtp" else {"model": tmp_path / "drafter"}
    outs = generate(coach, target, {"backend": backend} | companion, **engine)

    assert outs[-1].usage.cached_tokens == 174
    assert any(step[0][1].drafts and not step[-1][1].drafts for step in coach.steps if step)
    assert any(all(chunk.drafts for _, chunk in step) for step in coach.steps if step[1:])
    for tokens, drafts, logits in coach.rounds:
        expected, chosen = reference(tokens, len(drafts))
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        assert drafts == chosen
    if backend == "dflash2":
        assert any(drafts != logits.argmax(axis=1).tolist() for _, drafts, logits in coach.rounds)


def test_an_optimized_head_is_the_full_one_at_four_bits_for_some_tokens(coach, tmp_path, cache):
    target = save(tmp_path / "target", "llama")
    reference = drafters.DFlash(target, tmp_path / "drafter")
    asked = {"backend": "dflash", "model": tmp_path / "drafter"}
    generate(coach, target, asked | {"proposal_head": "optimized", "proposal_rows": 100})

    kept = np.array([*range(97), 256, 257, 258])
    for tokens, drafts, logits in coach.rounds:
        expected = reference(tokens, len(drafts))[0][:, kept]
        assert 0.03 < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 0.15
        assert drafts == kept[logits.argmax(axis=1)].tolist()
    assert any("proposal head" in m.read_text() for m in cache.glob("models/*/manifest.json"))


def test_a_model_that_drafts_for_itself_is_always_right(tiny):
    asked = {"backend": "draft", "model": tiny, "draft_tokens": 3}
    with jaxinfer.load(tiny, engine=ENGINE, speculative=asked) as llm:
        timings = llm.generate(PROMPTS[0], **GREEDY).timings
    assert timings.accepted_tokens == timings.drafted_tokens == 17


def test_mtp_weights_go_through_a_checkpoint_and_are_loaded_only_if_used(tmp_path, command):
    drafters.Mtp(target := save(tmp_path / "target", "qwen3_5"))
    assert command("convert", target, tmp_path / "out", "--quantize", "int8")[0] == 0
    with (
        jaxinfer.load(tmp_path / "out") as plain,
        jaxinfer.load(tmp_path / "out", speculative={"backend": "mtp"}) as drafting,
    ):
        tensors = [llm._processor.plan.sharding.bundle.tensors for llm in (plain, drafting)]
    assert not any("fc" in name for name in tensors[0])
    assert tensors[1]["drafter.network.fc.weight"].format.name.startswith("int8")


def test_a_warm_start_builds_no_model_until_the_drafter_changes(tmp_path, warm):
    target, draft = (save(tmp_path / name, "llama") for name in ("target", "draft"))

    def accepted():
        speculative = {"backend": "draft", "model": draft}
        with jaxinfer.load(target, engine=ENGINE, speculative=speculative) as llm:
            return llm.generate(PROMPTS[0], **GREEDY).timings.accepted_tokens

    first = accepted()
    with warm():
        assert accepted() == first > 15
    stored = load_file(draft / "model.safetensors")
    save_file({n: x.flip(0) for n, x in stored.items()}, draft / "model.safetensors")
    assert accepted() < 5


def test_broken_mtp_weights_cost_only_speculation(tmp_path, caplog):
    drafters.Mtp(target := save(tmp_path / "target", "qwen3_5"))
    tensors = load_file(file := target / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "mtp.fc.weight"}, file)
    jaxinfer.load(target).close()
    assert "lacks the tensor mtp.fc.weight" in caplog.text
    with pytest.raises(jaxinfer.Error, match="no weights for multi-token prediction"):
        jaxinfer.load(target, speculative={"backend": "mtp"})


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"backend": "mtp"}, r"no weights for multi-token prediction. It needs .* mtp\.\*"),
        ({"backend": "dflash"}, "speculative.model must name a DFlash checkpoint"),
        ({"backend": "draft"}, "speculative.model must name a smaller model"),
        ({"backend": "mtp", "draft_tokens": 6}, "from 1 to 5"),
        ({"backend": "ngram", "draft_tokens": 0}, "from 1 to 15"),
        ({"backend": "none", "draft_tokens": 3}, 'is 3, but speculative.backend is "none"'),
        ({"proposal_head": "optimized"}, "which has none"),
        ({"backend": "mtp", "proposal_rows": 9}, "proposal_rows needs"),
        ({"backend": "ngram", "model": "a/b"}, "which takes none"),
    ],
)
def test_settings_that_cannot_act_are_refused(tiny, asked, message):
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tiny, speculative=asked)


def test_a_companion_must_suit_the_backend_and_the_model(tiny, tiny_copy, tmp_path):
    def refusal(model, backend, companion, **engine):
        with pytest.raises(jaxinfer.Error) as refused:
            jaxinfer.load(
                model, engine=engine, speculative={"backend": backend, "model": companion}
            )
        return str(refused.value)

    drafters.DFlash(tiny, first := tmp_path / "first")
    assert 'but first is for "dflash"' in refusal(tiny, "dflash2", first)
    assert 'is for "draft"' in refusal(tiny, "dflash", tiny_copy)
    assert "name it as speculative.model" in refusal(first, "draft", tiny)
    assert "num_layers 2, not 3" in refusal(save(tmp_path / "deeper", "lfm2"), "dflash", first)
    edit_json(tiny_copy / "config.json", max_position_embeddings=64)
    assert "trained for 64 tokens" in refusal(tiny, "draft", tiny_copy, max_context=65)
    with jaxinfer.load(tiny, speculative={"backend": "draft", "model": tiny_copy}) as llm:
        assert "up to 64 a request" in repr(llm)
    other = byte_tokenizer()
    other.add_tokens([f"word{n}" for n in range(9)])
    other.save(str(tiny_copy / "tokenizer.json"))
    assert "vocabularies differ" in refusal(tiny, "draft", tiny_copy)
