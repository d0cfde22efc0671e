"""The format of gpt-oss, by the examples of its guide and by its own chat template."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer
from jaxinfer.text.harmony import HarmonySplitter
from jaxinfer.text.tools.styles.in_json import Harmony
from tests.support.tiny import byte_tokenizer, edit_json, save_tiny
from tests.text.test_tools import parse

THOUGHT = "<|channel|>analysis<|message|>Hm < 2.<|end|><|start|>assistant"
CALL = [("f", '{"flag": true}')]
REPLIES = {
    THOUGHT + "<|channel|>final<|message|>Yes <|": ("Hm < 2.", "Yes <|", []),
    "<|channel|>final <|constrain|>json<|message|>{}": ("", "{}", []),
    THOUGHT + '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"flag":true}': (
        "Hm < 2.",
        "",
        CALL,
    ),
    THOUGHT + ' to=functions.f<|channel|>commentary json<|message|>{"flag":true}': (
        "Hm < 2.",
        "",
        CALL,
    ),
    "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
    '<|channel|>analysis to=functions.f code<|message|>{"flag":true}': ("", "Let me look.", CALL),
    THOUGHT + THOUGHT + "<|channel|>fin": ("Hm < 2.\n\nHm < 2.", "", []),
    "No header": ("", "No header", []),
}
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "required": ["flag"]}}
TOOL["parameters"] |= {"properties": {"flag": {"type": "boolean"}}, "additionalProperties": False}
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("reply", REPLIES)
@given(cuts=st.lists(st.integers(0, 200), max_size=8))
def test_any_split_gives_the_reasoning_text_and_calls(reply, cuts):
    splitter, edges = HarmonySplitter(), [0, *sorted(cuts), None]
    parts = [splitter.add(reply[a:b], is_last=b is None) for a, b in pairwise(edges)]
    text, calls = parse(Harmony(), [answer for _, answer in parts])
    calls = [(name, json.dumps(json.loads(arguments))) for name, arguments in calls]
    assert ("".join(reasoning for reasoning, _ in parts), text, calls) == REPLIES[reply]


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    """Its weights are random, so only the guidance makes it keep to the format."""
    folder = save_tiny(
        tmp_path_factory.mktemp("harmony"), "llama", vocab_size=270, max_position_embeddings=2048
    )
    names = "start", "channel", "message", "end", "constrain", "call", "return"
    (tokenizer := byte_tokenizer()).add_special_tokens([f"<|{name}|>" for name in names])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = (data / "templates" / "more" / "openai-gpt-oss-120b.jinja").read_text()
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with jaxinfer.load(folder) as llm:
        yield llm


@pytest.mark.parametrize("seed", range(4))
def test_grammars_and_budgets_keep_to_the_channels(model, seed):
    how = {"seed": seed, "temperature": 1, "max_tokens": 200, "thinking_budget": 5}
    out = model.generate(ASKED, regex="[ab]{3}", **how)
    assert set(out.text) <= {"a", "b"}
    assert (len(out.text), out.finish_reason) == (3, "stop")
    out = model.generate(
        ASKED, tools=[TOOL], tool_choice="required", parallel_tool_calls=False, **how
    )
    assert [(call.name, [*json.loads(call.arguments)]) for call in out.tool_calls] == [
        ("f", ["flag"])
    ]
    assert not out.text
    raw = model.generate(ASKED, regex="a", thinking=False, raw_output=True, seed=seed).text
    assert raw.startswith("<|channel|>final<|message|>a")


def test_the_effort_and_a_past_call_reach_the_template(model):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    past = {"role": "assistant", "content": "<|start|>", "reasoning": "Hm.", "tool_calls": [call]}
    turns = [*ASKED, past, {"role": "tool", "content": "<|start|>", "tool_call_id": "1"}]
    out = model.generate(
        turns, tools=[TOOL], reasoning_effort="xhigh", max_tokens=0, prompt_logprobs=0
    )
    text = model.tokenizer.decode(ids := [its.token_id for its in out.prompt_logprobs[1:]])
    assert "Reasoning: high\n" in text
    assert "Hm.\n\n<|start|>" in text
    assert ids.count(*model.tokenizer.encode("<|start|>")) == 6
