"""Each field that a client can send acts, is harmless, or is refused by name."""

import json
import typing

import anthropic.types.beta.message_create_params as beta_messages
import httpx
import openai
import pytest
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from openai.types import completion_create_params as completions
from openai.types.audio import transcription_create_params, translation_create_params
from openai.types.chat import completion_create_params as chat
from openai.types.responses import input_token_count_params, response_create_params

from jaxinfer.config import Options
from jaxinfer.serve import fields
from jaxinfer.serve.anthropic.conversation import Conversation
from jaxinfer.serve.bodies import convert
from jaxinfer.serve.openai.chat import ChatRequest
from tests.serve.conftest import refused
from tests.serve.test_openai import FUNCTIONS, HI, each_way, whole_or_streamed
from tests.support.scripted import HELLO, THOUGHT

# A name stands for that field wherever it is. `kinds` are the values of `type` that are read; an
# object of another type is refused, or skipped if it is a hosted tool. `opaque` fields are not
# entered: they are refused or harmless as a whole.
HINTS = """
    metadata user safety_identifier service_tier prompt_cache_key prompt_cache_retention
    prompt_cache_breakpoint include_obfuscation detail verbosity moderation
"""
PROTOCOLS = {
    "chat": {
        "types": [chat.CompletionCreateParamsStreaming],
        "unsupported": fields.CHAT,
        "kinds": """
            text image_url input_audio refusal function json_schema json_object allowed_tools
        """,
        "acts": """
            messages model content role name text type image_url url input_audio data refusal
            tool_calls id function arguments tool_call_id frequency_penalty presence_penalty
            logit_bias logprobs top_logprobs max_tokens max_completion_tokens n parallel_tool_calls
            reasoning_effort response_format json_schema schema description strict seed stop stream
            stream_options include_usage temperature top_p tool_choice tools parameters
            allowed_tools mode
        """,
        "harmless": f"{HINTS} prediction prompt_cache_options store format",
    },
    "completions": {
        "types": [completions.CompletionCreateParamsStreaming],
        "unsupported": {**fields.COMPLETIONS, "best_of": None},
        "acts": """
            model prompt echo frequency_penalty presence_penalty logit_bias logprobs max_tokens n
            seed stop stream stream_options include_usage temperature top_p suffix
        """,
        "harmless": HINTS,
    },
    "responses": {
        "types": [
            response_create_params.ResponseCreateParamsStreaming,
            input_token_count_params.InputTokenCountParams,
        ],
        "unsupported": {**fields.RESPONSES, "file_id": None},
        "kinds": """
            message input_text input_image output_text refusal function_call function_call_output
            custom_tool_call custom_tool_call_output reasoning summary_text reasoning_text
            item_reference function namespace text json_schema json_object
        """,
        "acts": """
            model input instructions content role type text image_url refusal id call_id name
            namespace arguments output summary include max_output_tokens parallel_tool_calls
            previous_response_id reasoning effort context store stream stream_options temperature
            top_p top_logprobs format schema description strict tool_choice tools parameters
            allowed_callers truncation prompt_cache_options prewarm
        """,
        "harmless": f"""{HINTS}
            access_programs background_options context_management image max_tool_calls personality
            storage_routing comparison_response_id mode ttl experimental generate_summary phase
            status annotations logprobs encrypted_content caller async defer_loading output_schema
        """,
    },
    "messages": {
        "types": [
            message_create_params.MessageCreateParamsStreaming,
            message_count_tokens_params.MessageCountTokensParams,
        ],
        "shallow": [beta_messages.MessageCreateParamsStreaming],
        "unsupported": {**fields.MESSAGES, "transformations": None, "thread": None},
        "kinds": """
            text image base64 url document content search_result thinking redacted_thinking tool_use
            tool_result tool_reference json_schema enabled disabled adaptive auto any tool none
            custom
        """,
        "acts": """
            model max_tokens messages system role content type text source data url title context
            thinking signature budget_tokens display id name input tool_use_id is_error status
            tool_name output_config effort format schema stop_sequences stream tool_choice tools
            disable_parallel_tool_use input_schema description input_examples strict allowed_callers
        """,
        "harmless": """
            cache_control citations media_type caller toolset_name defer_loading metadata
            eager_input_streaming inference_geo service_tier speed user_profile_id workspace_id
            billing_policy context_management fallbacks fallback_credit_token resumption
            server_timeout_minutes diagnostics betas
        """,
    },
    "audio": {
        "types": [
            transcription_create_params.TranscriptionCreateParamsStreaming,
            translation_create_params.TranslationCreateParams,
        ],
        "unsupported": fields.AUDIO,
        "kinds": "server_vad",
        "acts": """
            file model language prompt response_format temperature timestamp_granularities stream
            chunking_strategy type threshold prefix_padding_ms silence_duration_ms
        """,
        "harmless": "",
    },
}


def names_in(annotation, kinds, opaque, seen):
    if not typing_extensions.is_typeddict(annotation):
        for inner in typing.get_args(annotation):
            yield from names_in(inner, kinds, opaque, seen)
    elif annotation not in seen:
        seen.add(annotation)
        hints = typing_extensions.get_type_hints(annotation)
        tags = {tag for tag in typing.get_args(hints.get("type")) if isinstance(tag, str)}
        for name, inner in hints.items() if not tags or tags & kinds else ():
            yield name
            yield from () if name in opaque else names_in(inner, kinds, opaque, seen)


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_the_clients_have_no_field_that_is_not_accounted_for(protocol):
    opaque = {*protocol["harmless"].split(), *protocol["unsupported"]}
    kinds = set(protocol.get("kinds", "").split())
    found = {name for kind in protocol["types"] for name in names_in(kind, kinds, opaque, set())}
    found |= {name for kind in protocol.get("shallow", ()) for name in kind.__annotations__}
    assert found - opaque - set(protocol["acts"].split()) == set()


@pytest.mark.parametrize(
    ("route", "body", "unsupported"),
    [
        ("chat/completions", HI, fields.CHAT),
        ("completions", {"prompt": "a"}, fields.COMPLETIONS),
        ("responses", {"input": "a"}, fields.RESPONSES),
        ("messages", HI, fields.MESSAGES),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, route, body, unsupported):
    with httpx.Client(base_url=f"{server.url}/v1") as client:
        for name, is_neutral in unsupported.items():
            value = next(value for value in (7, "block", "error") if not is_neutral(value))
            for key in reversed(name.split(".")):
                value = {key: value}
            error = client.post(route, json=body | value).json()["error"]
            assert error["message"] == f"{name} is not supported"


def test_llama_cpps_defaults_are_accepted_and_its_limits_act(server):
    defaults = dict.fromkeys(["dynatemp_range", "xtc_probability", "dry_multiplier", "mirostat"], 0)
    defaults |= dict.fromkeys(["n_keep", "n_indent", "n_probs", "min_keep", "n_discard"], 0)
    defaults |= dict.fromkeys(["seed", "top_n_sigma", "adaptive_target", "t_max_predict_ms"], -1)
    defaults |= {"typical_p": 1.0, "repeat_last_n": 64, "lora": [], "cache_prompt": True}
    defaults |= {"samplers": ["penalties", "dry", "top_k", "top_p", "min_p", "temperature"]}
    create = server.client().chat.completions.create
    for unlimited in ({"n_predict": -1}, {"n_predict": -2}):
        assert create(**HI, extra_body=defaults | unlimited).choices[0].message.content == HELLO
    assert create(**HI, extra_body={"n_predict": 3, "n_cmpl": 2}).usage.completion_tokens == 6
    (choice,) = create(**HI, extra_body={"thinking_budget_tokens": 2}).choices
    assert choice.message.reasoning_content == "Pondering it."
    for samplers in (["top_k", "temp"], "kt", "top-k;temperature"):
        body = convert(HI | {"samplers": samplers, "top_k": 3, "top_p": 0.5}, ChatRequest)
        options = body.with_decoding(Options())
        assert (options.top_k, options.top_p, options.temperature) == (3, 1, None)


@each_way
@pytest.mark.parametrize(
    ("asked", "tokens"),
    [
        (
            {},
            [
                "Hello",
                " <b>wor",
                "ld</b> ",
                r"bytes:\xf0\x9f",
                r"bytes:\xa6\x99",
                " Q",
                ": bye",
                "!",
            ],
        ),
        ({"stop": ["wor?", "d<"]}, ["Hello", " <b>wor", "l"]),
        ({"messages": [{"role": "user", "content": "calls"}], "tools": FUNCTIONS}, ["Looking."]),
    ],
)
def test_logprobs_spell_the_content(server, stream, asked, tokens):
    (choice,) = whole_or_streamed(server, stream, **HI | asked, logprobs=True).choices
    entries = choice.logprobs.content
    assert [entry.token for entry in entries] == tokens
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content


def test_a_token_is_placed_at_the_character_in_which_it_begins(server):
    body = {"prompt": "é 🦉a", "max_tokens": 0, "echo": True, "logprobs": 20}
    (choice,) = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    logprobs = choice["logprobs"]
    assert logprobs["text_offset"] == [0, 0, 0, 1, 2, 2, 2, 2, 3]
    assert logprobs["tokens"][1:4] == [r"bytes:\xc3", r"bytes:\xa9", " "]
    assert all(len(top) >= 20 for top in logprobs["top_logprobs"][1:])


def test_truncation_drops_the_earliest_turns(server):
    responses = server.client().responses
    turns = [{"role": role, "content": "x" * 400} for role in ["user", "assistant"] * 3]
    asked = {"model": "m", "instructions": "Be brief", "input": [*turns, *HI["messages"]]}
    with refused(openai.BadRequestError, "context_length_exceeded"):
        responses.create(**asked)
    reply = responses.create(**asked, truncation="auto", max_output_tokens=30, store=False)
    counted = responses.input_tokens.count(**asked | {"input": asked["input"][2:]})
    assert (reply.output_text, reply.usage.input_tokens) == (HELLO, counted.input_tokens)


def test_prewarming_generates_nothing(server):
    reply = server.client().responses.create(
        model="m", input="hi", prompt_cache_options={"prewarm": True}, store=False
    )
    assert (reply.status, reply.usage.output_tokens) == ("completed", 0)


def test_what_is_said_for_the_model_reaches_it():
    source = {"type": "text", "media_type": "text/plain", "data": "BODY"}
    blocks = [
        {"type": "document", "source": source, "title": "TITLE", "context": "CONTEXT"},
        {"type": "document", "source": {"type": "content", "content": "INNER"}},
        {"type": "search_result", "source": "URL", "title": "HIT", "content": []},
        {"type": "tool_result", "tool_use_id": "1", "status": "failed"},
    ]
    tools = [{"name": "f", "input_examples": [{"a": "EXAMPLE"}]}]
    tools += [{"name": "HIDDEN", "allowed_callers": ["code_execution_20250825"]}]
    body = {"messages": [{"role": "user", "content": blocks}], "tools": tools}
    conversation = convert(body, Conversation)
    shown = json.dumps([conversation.prompt, conversation.functions()])
    words = "BODY TITLE CONTEXT INNER URL HIT failed EXAMPLE HIDDEN"
    assert [word for word in words.split() if word not in shown] == ["HIDDEN"]
    format = {"type": "json_schema", "json_schema": {"description": "WHY", "schema": {}}}
    assert convert(HI | {"response_format": format}, ChatRequest).prompt()[0]["content"] == "WHY"


def test_a_past_refusal_and_a_function_call_reach_the_model(server):
    def prompt(**turn):
        messages = [*HI["messages"], {"role": "assistant", **turn}, *HI["messages"]]
        return httpx.post(f"{server.url}/tokenize", json={"messages": messages}).json()["tokens"]

    call = {"name": "clock", "arguments": "{}"}
    assert prompt(refusal="No") == prompt(content="No")
    assert prompt(function_call=call) == prompt(tool_calls=[{"function": call}])


def test_omitted_thinking_comes_back_in_its_signature(server):
    messages = server.anthropic().messages
    asked = HI | {"max_tokens": 50, "thinking": {"type": "adaptive", "display": "omitted"}}
    with messages.stream(**asked) as stream:
        replies = [stream.get_final_message(), messages.create(**asked)]
    for reply in replies:
        thinking, text = reply.content
        assert (thinking.thinking, text.text) == ("", HELLO)
        turn = {"role": "assistant", "content": [thinking.to_dict()]}
        assert convert({"messages": [turn]}, Conversation).prompt[0]["reasoning_content"] == THOUGHT
