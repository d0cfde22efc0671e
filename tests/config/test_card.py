"""A run card beside its GGUF."""

import msgspec
import pytest
import yaml

import jaxinfer
from jaxinfer.config import Layer
from jaxinfer.engine.request import Finished, Timings, Token
from jaxinfer.loader.settings import configure
from tests.conftest import ROOT
from tests.serve.conftest import serving
from tests.support.gguf_files import save_gguf
from tests.support.tiny import BOS, EOS

EXACT = {"precision": "exact"}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return save_gguf(tiny, tmp_path_factory.mktemp("card") / "model.gguf")


def write_card(folder, tags=("<think>", "</think>"), stops=("eos_token", "max_tokens"), **sections):
    trace = dict(zip(["opening_tag", "closing_tag"], tags, strict=True))
    card = {
        "input": {"preprocessing": [{"apply_chat_template": "x"}, {"tokenize": {"add_bos": True}}]},
        "output": {"postprocessing": {"reasoning_trace": trace, "stop_on": list(stops)}},
        "generation": {
            "temperature": 0.6,
            "top_p": 0.9,
            "max_tokens": 12,
            "n_ctx": 128,
            "n_threads": 1,
        },
        "model": {
            "format": "gguf",
            "architecture": "llama",
            "num_layers": 2,
            "rope_freq_base": 1e4,
        },
    }
    (folder / "card.yaml").write_text(yaml.safe_dump(card | sections), "utf-8-sig", newline="\r\n")
    return folder / "card.yaml"


def test_the_shipped_config_says_what_the_published_card_says(data, model):
    shipped = ROOT / "configs" / "deepseek-r1-1.5b-q4_k_m.toml"
    card = Layer("test", {"model.card": data.parent / "seeds" / "run-card.yaml"})
    ours = configure(shipped, Layer("test", {"model.path": model}), log_level="error").settings
    theirs = configure(model, card, log_level="error").settings
    assert msgspec.structs.replace(theirs.model, card=None) == ours.model
    assert (theirs.engine, theirs.generation) == (ours.engine, ours.generation)
    assert (ours.engine.max_context, ours.generation.sampling.temperature) == (4096, 0.6)


def test_sampling_context_threads_and_bos_apply(model, llm, tmp_path):
    ids = [BOS, *llm.tokenizer.encode("<|turn|>user: hi</s><|turn|>assistant: ")]
    expected = llm.generate(ids, temperature=0.6, top_p=0.9, max_tokens=12, seed=1)
    with jaxinfer.load(model, model={"card": write_card(tmp_path)}, engine=EXACT) as carded:
        out = carded.generate("hi", seed=1)
        assert "1 thread:" in repr(carded) and "up to 128" in repr(carded)
        assert carded.generate("<s>hi", chat=False, max_tokens=1).usage.prompt_tokens == 3
    assert (out.token_ids, out.usage) == (expected.token_ids, expected.usage)


@pytest.mark.parametrize("closing", ["</think>", "<|turn|>"], ids=["text", "control token"])
def test_a_template_that_opens_the_reasoning(model, tmp_path, closing):
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}<think>\n\n")
    card = write_card(tmp_path, tags=["<think>", closing], stops=["eos_token", "!"])
    with jaxinfer.load(model, model={"card": card, "chat_template": template}) as llm:
        request_state, encode = llm._processor.prepare("hi", {}), llm.tokenizer.encode
    assert request_state.requests[0].stop_token_ids == {EOS, *encode("!")}
    updates = []
    for event in [*map(Token, encode(f"a🦙{closing}\n\nb!")), Finished("stop", Timings(0, 0, 0))]:
        request_state.replies[0].feed(updates.append, event)
    *deltas, done = updates
    assert [(d.reasoning, d.text) for d in deltas] == [("a", ""), ("🦙", ""), ("", "b")]
    assert (done.reasoning, done.text) == ("a🦙", "b")


def test_reasoning_reaches_the_command_line_and_the_server(model, tmp_path, command):
    """The tags are chosen from what this model says, so that it closes its reasoning."""
    settings = {"generation": {"temperature": 0, "max_tokens": 40}}
    with jaxinfer.load(model, model={"card": write_card(tmp_path, **settings)}) as llm:
        whole = llm.generate("hi").text
    closing = next(letter for letter in whole[4:] if letter.isalnum() and letter not in whole[:4])
    reasoning, _, answer = whole.partition(closing)
    reasoning, answer = reasoning.strip(), answer.lstrip()
    assert reasoning and answer
    card = write_card(tmp_path, tags=["assistant:", closing], **settings)

    status, out, err = command("run", model, "--card", card, "--prompt=hi")
    assert (status, out) == (0, answer + "\n")
    assert err.startswith(f"{reasoning}\nwarning: the reply was cut short by max_tokens")
    with serving(
        model, tmp_path / "log", f"model.card={card}", "engine.max_concurrency=1"
    ) as server:
        request = {"model": "model", "messages": [{"role": "user", "content": "hi"}]}
        create = server.client().chat.completions.create
        message = create(**request).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in create(**request, stream=True)]
    assert (message.reasoning_content, message.content) == (reasoning, answer)
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    assert "".join(delta.content or "" for delta in deltas) == answer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model": {"num_layers": 28, "num_kv_heads": 3}},
            "num_layers is 2, not 28; num_kv_heads is 2, not 3",
        ),
        ({"generation": {"temprature": 1}}, "generation.temprature is not a key"),
        ({"generation": {"n_ctx": "big"}}, "card.yaml: engine.max_context = 'big'"),
        ({"stops": ["two words"]}, "'two words', which is not one token"),
        ({"genration": {}}, "is not a run card.*genration"),
    ],
)
def test_what_disagrees_is_named(model, tmp_path, changes, message):
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(model, model={"card": write_card(tmp_path, **changes)})
