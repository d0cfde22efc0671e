import asyncio
import gc
import shutil

import jax
import numpy as np
import pytest

import jaxinfer
from tests.conftest import SMOLLM
from tests.support.tiny import VOCABULARY, edit_json


def test_generate_by_name_keeps_the_model_loaded(smollm):
    out = jaxinfer.generate(SMOLLM, "What is the capital of France?")
    assert (out.text, out.finish_reason) == ("The capital of France is Paris.", "stop")
    assert (out.usage.completion_tokens, out.usage.cached_tokens) == (len(out.token_ids), 0)
    assert out.timings.prefill > 0
    (kept,) = jaxinfer.api._kept.values()
    assert jaxinfer.generate(SMOLLM, "1, 2, 3,", chat=False, max_tokens=2).text == " 4"
    assert list(jaxinfer.api._kept.values()) == [kept]


def test_every_form_of_prompt_is_the_same_request(llm):
    text = "<|turn|>user: hi</s><|turn|>assistant: "
    ids = llm.tokenizer.encode(text)
    prompts = ["hi", [{"role": "user", "content": "hi"}], ids, np.array(ids)]
    outs = [
        *llm.generate_batch(prompts, max_tokens=9),
        llm.generate(text, chat=False, max_tokens=9),
    ]
    assert [out.token_ids for out in outs] == [outs[0].token_ids] * 5


def test_a_stream_joins_to_the_text(llm):
    options = {"max_tokens": 60, "temperature": 1, "seed": 3, "ignore_eos": True}
    out = llm.generate("hi", **options)
    assert "".join(delta.text for delta in llm.stream("hi", **options)) == out.text
    assert out.text == llm.tokenizer.decode(out.token_ids, skip_special_tokens=True)


def test_without_a_seed_samples_differ(llm):
    a, b = llm.generate_batch(["hi"] * 2, max_tokens=30, temperature=2, ignore_eos=True)
    assert a.token_ids != b.token_ids


def test_any_end_token_stops_and_is_not_printed(llm, tiny_copy):
    free = llm.generate("hi", max_tokens=9, ignore_eos=True).token_ids
    end = free.index(free[4])
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[257, free[4]])
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as other:
        assert other.generate("hi", max_tokens=9, ignore_eos=True).token_ids == free
        for out in (other.generate("hi"), llm.generate("hi", stop_token_ids=[free[4]])):
            assert (out.token_ids, out.finish_reason) == (free[: end + 1], "stop")
            assert out.text == llm.tokenizer.decode(free[:end], skip_special_tokens=True)


def test_a_request_overrides_the_config_which_overrides_the_model(llm, tiny_copy):
    def tokens(model, **options):
        return model.generate("hi", ignore_eos=True, **options).token_ids

    edit_json(tiny_copy / "generation_config.json", do_sample=True, temperature=2.0, top_k=3)
    generation = {"max_tokens": 20, "sampling": {"top_k": 9, "seed": 1}}
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}, generation=generation) as other:
        same = {"max_tokens": 20, "temperature": 2, "seed": 1}
        assert tokens(other) == tokens(llm, **same, top_k=9)
        assert tokens(other, top_k="model") == tokens(llm, **same, top_k=3) != tokens(other)
        assert tokens(other, temperature=0, max_tokens=5) == tokens(llm, max_tokens=5)


def test_a_full_context_ends_the_reply(llm):
    out = llm.generate([1] * 500, ignore_eos=True, max_tokens=1000)
    assert (len(out.token_ids), out.finish_reason) == (12, "length")
    assert llm.logits([1] * 512).shape == (512, VOCABULARY)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 512, {}, "512 tokens, but engine.max_context allows 512"),
        ("x" * 10**7, {}, "characters, but engine.max_context allows 512"),
        ([], {}, "empty"),
        ("", {"chat": False}, "empty"),
        ([1, VOCABULARY], {}, "261 is not a token id below 261"),
        ([-1], {}, "-1 is not a token id"),
        (["a", "b"], {}, "'a' is not a token id"),
        (7, {}, "a prompt is a string"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"content": "hi"}], {}, r"messages\[0\] needs a role"),
        ("hi", {"max_token": 1}, "did you mean max_tokens"),
        ("hi", {"temperature": -1}, "temperature = -1"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_is_refused_by_name(llm, prompt, options, message):
    with pytest.raises(jaxinfer.Error, match=message):
        llm.generate(prompt, **options)


def test_a_missing_model(tmp_path):
    with pytest.raises(jaxinfer.Error, match=r"nothing\.gguf: No such file"):
        jaxinfer.load(tmp_path / "nothing.gguf")


def test_a_template_file_overrides_the_models(tiny, llm, tmp_path):
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    (tmp_path / "c.toml").write_text(f'[model]\npath = "{tiny}"\nchat_template = "t.jinja"')
    with jaxinfer.load(tmp_path / "c.toml", engine={"precision": "exact"}) as other:
        expected = llm.generate("Q: hi", chat=False, max_tokens=6).token_ids
        assert other.generate("hi", max_tokens=6).token_ids == expected


def test_random_weights_need_only_a_config(tiny, tmp_path):
    config = shutil.copy(tiny / "config.json", tmp_path / "shape.json")
    with jaxinfer.load(config, model={"random_weights": True}) as random:
        assert np.ptp(random.logits([1, 2, 3])) > 0
        with pytest.raises(jaxinfer.Error, match="no tokenizer"):
            random.generate("hi")


def test_it_works_under_a_running_event_loop_and_closing_frees_the_arrays(tiny_copy):
    async def cell():
        with jaxinfer.load(tiny_copy) as loaded:
            assert loaded.generate("hi", max_tokens=3, ignore_eos=True).finish_reason == "length"
        return loaded

    gc.collect()
    before = len(jax.live_arrays())
    closed = asyncio.run(cell())
    assert len(jax.live_arrays()) <= before
    with pytest.raises(jaxinfer.Error, match="closed"):
        closed.generate("hi")


@pytest.mark.parametrize(
    "name", ["swapped with a long prompt " * 20, "x" * 300, "~nobody-here/m.gguf"]
)
def test_a_name_that_no_path_can_have(name):
    with pytest.raises(jaxinfer.Error, match=r"too long|No such file"):
        jaxinfer.load(name)


def test_neutral_filters_leave_a_greedy_model_greedy(llm):
    options = {"max_tokens": 20, "stop_token_ids": [np.int64(260)]}
    assert (
        llm.generate("hi", top_p=1, top_k=0, **options).text == llm.generate("hi", **options).text
    )
