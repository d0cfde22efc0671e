"""Chat Completions and Completions. The client checks every answer against its own types."""

import json
import re

import httpx
import openai
import pytest
from pydantic import BaseModel

from tests.support.scripted import CALLS, HELLO, THOUGHT, TOOLS

HI = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]


class Flag(BaseModel):
    on: bool


def whole_or_streamed(server, stream, **asked):
    chat = server.client().chat.completions
    if not stream:
        return chat.create(**asked)
    with chat.stream(**asked, stream_options={"include_usage": True}) as helper:
        return helper.get_final_completion()


each_way = pytest.mark.parametrize("stream", [False, True])


@each_way
def test_reasoning_usage_logprobs_and_n(server, stream):
    reply = whole_or_streamed(
        server, stream, **HI, n=2, temperature=0, logprobs=True, top_logprobs=2
    )
    assert [choice.index for choice in reply.choices] == [0, 1]
    for choice in reply.choices:
        assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, HELLO)
        spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
        assert spelt == HELLO
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    counted = httpx.post(f"{server.url}/tokenize", json=HI).json()["count"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (counted, 28)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 10


@each_way
def test_a_tool_round_trip(server, stream):
    messages = [{"role": "user", "content": "calls"}]
    (choice,) = whole_or_streamed(
        server, stream, model="m", messages=messages, tools=FUNCTIONS
    ).choices
    calls = choice.message.tool_calls
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    messages += [choice.message.to_dict() | {"content": None}]
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in calls]
    (choice,) = whole_or_streamed(
        server, stream, model="m", messages=messages, tools=FUNCTIONS
    ).choices
    assert (choice.message.content, choice.finish_reason) == ("It is sunny.", "stop")


@pytest.mark.parametrize("thinks", [True, False])
def test_structured_output(server, thinks):
    extra = {"chat_template_kwargs": {"enable_thinking": thinks}}
    (choice,) = (
        server.client().chat.completions.parse(**HI, response_format=Flag, extra_body=extra).choices
    )
    assert isinstance(choice.message.parsed, Flag)
    assert hasattr(choice.message, "reasoning_content") == thinks


@pytest.mark.parametrize(
    ("extra", "content"),
    [
        ({"stop": "Q:"}, "Hello <b>world</b> 🦙 "),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"guided_regex": "y{3}"}, "yyy"),
        (
            {"stop": [""], "max_tokens": -1, "store": False, "cache_prompt": True, "tools": []},
            HELLO,
        ),
    ],
)
def test_what_other_servers_clients_send(server, extra, content):
    assert (
        server.client().chat.completions.create(**HI, extra_body=extra).choices[0].message.content
        == content
    )


def test_completions_of_several_prompts_whole_and_streamed(server):
    asked = {"model": "m", "prompt": ["<|result|>", "<|forever|>"], "n": 2, "temperature": 0}
    reply = server.client().completions.create(**asked)
    expected = [("It is sunny.", "stop")] * 2 + [("la di " * 8, "length")] * 2
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == expected
    lenient = openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none"
    )  # its type lacks null reasons
    *chunks, last = lenient.completions.create(
        **asked, echo=True, stream=True, stream_options={"include_usage": True}
    )
    for index, (text, _) in enumerate(expected):
        joined = "".join(c.choices[0].text for c in chunks if c.choices[0].index == index)
        assert joined == asked["prompt"][index // 2] + text
    assert (last.usage, reply.usage.prompt_tokens) == (reply.usage, 4)


def test_a_prompts_logprobs_as_harnesses_ask_for_them(server, reciter):
    ids = reciter.tokenizer.encode("<s>ab<|result|>c")
    body = {"prompt": [ids], "max_tokens": 0, "echo": True, "logprobs": 1}
    (choice,) = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    (score,) = reciter.score([(ids[:1], ids[1:])])
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"] == [None, *map(pytest.approx, score.token_logprobs)]
    assert logprobs["top_logprobs"][0] is None
    assert logprobs["top_logprobs"][-1].keys() == {"It is ", "c"}
    assert [choice["text"][at:] for at in logprobs["text_offset"]][-2:] == ["<|result|>c", "c"]


def test_the_prompts_of_one_request_share_their_context(server, reciter):
    def prefilled():
        metrics = httpx.get(f"{server.url}/metrics").text
        return float(re.search(r"^jaxinfer_prefill_tokens_total (.*)", metrics, re.M)[1])

    prompts, before = [[*range(40, 90), last] for last in (5, 6, 7)], prefilled()
    body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    assert prefilled() - before == 51 + 2 * 2
    for ids, choice in zip(prompts, choices, strict=True):
        (score,) = reciter.score([(ids[:1], ids[1:])])
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(score.token_logprobs)


def test_offsets_count_the_characters_of_the_text(server):
    body = {"prompt": "aéb", "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2]  # BOS, and é in two tokens


def test_tokenize_and_detokenize_with_one_bos_everywhere(server):
    def post(route, **body):
        return httpx.post(f"{server.url}/{route}", json=body).json()

    bare, text, chat = (
        post("tokenize", **b)["tokens"]
        for b in [{"prompt": "é", "add_special_tokens": False}, {"prompt": "é"}, HI]
    )
    assert [post("detokenize", tokens=ids)["prompt"] for ids in (bare, text)] == ["é", "<s>é"]
    assert (
        post("detokenize", tokens=chat)["prompt"]
        == "<s><|turn|>user:hi</s><|turn|>assistant:<|plain|>"
    )
    assert post("tokenize", prompt="<s>é")["tokens"] == text
    assert post("v1/responses/input_tokens", input="hi")["input_tokens"] == len(chat)
    assert post("v1/messages/count_tokens", **HI)["input_tokens"] == len(chat)
    assert "not a token id" in post("detokenize", tokens=[9999])["error"]["message"]


def test_token_ids_come_on_request_as_in_vllm(server, reciter):
    client, turns = server.client(), [{"role": "user", "content": "hi"}]
    ids = reciter._processor.tokenize(turns, {})
    expected, asked = reciter.generate(turns).token_ids, {"extra_body": {"return_token_ids": True}}
    chat = client.chat.completions.create(model="m", messages=turns, **asked)
    assert (chat.prompt_token_ids, chat.choices[0].token_ids) == (ids, expected)
    first, *_, last = client.chat.completions.create(
        model="m", messages=turns, stream=True, **asked
    )
    assert (first.prompt_token_ids, last.choices[0].token_ids) == (ids, expected)

    body = {"prompt": ids, "max_tokens": 99, "return_token_ids": True}
    (choice,) = httpx.post(url := f"{server.url}/v1/completions", json=body).json()["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (ids, expected)
    events = httpx.post(url, json=body | {"stream": True}).text.split("data: ")[1:-1]
    first, *_, last = (json.loads(event)["choices"][0] for event in events)
    assert (first["prompt_token_ids"], last["token_ids"]) == (ids, expected)
    assert "token_ids" not in httpx.post(url, json={"prompt": ids}).text
