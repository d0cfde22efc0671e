"""What coding agents and editors send: Codex itself, Claude Code's requests, and llama.vim's."""

import json
import os
import re
import shutil
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest

from jaxinfer.serve import wire
from tests.conftest import ROOT
from tests.serve.conftest import refused, serving
from tests.serve.test_openai import FUNCTIONS, HI
from tests.support.programs import find_program
from tests.support.scripted import SCRIPTS, TOOLS, save_scripted

CALLS = {"model": "m", "messages": [{"role": "user", "content": "calls"}], "tools": FUNCTIONS}
LONG = [{"role": "user", "content": "a" * 3000}]


def test_no_call_is_generated_if_none_is_allowed(server):
    create = server.client().chat.completions.create
    asked = CALLS | {"messages": [*CALLS["messages"], {"role": "assistant", "content": ""}]}
    goes_on = {"continue_final_message": True}
    assert (
        create(**asked, tool_choice="none", extra_body=goes_on).choices[0].finish_reason == "stop"
    )
    (choice,) = create(**CALLS, tool_choice="none").choices
    assert choice.message.content.startswith("Looking.")
    assert "<tool_call" not in choice.message.content
    assert not choice.message.tool_calls


def test_allowed_tools_keep_the_prompt_and_bind_the_calls(server):
    client, clock = server.client(), {"type": "function", "name": "clock"}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    whole, bound = (
        client.chat.completions.create(**CALLS, tool_choice=its) for its in ("auto", choice)
    )
    assert bound.usage.prompt_tokens == whole.usage.prompt_tokens
    assert {call.function.name for call in bound.choices[0].message.tool_calls} == {"clock"}
    response = client.responses.create(
        model="m",
        input="calls",
        tools=[{"type": "function"} | tool for tool in TOOLS],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [clock]},
    )
    assert {item.name for item in response.output if item.type == "function_call"} == {"clock"}


def test_an_overflow_is_worded_as_by_each_service(server):
    client = server.client()
    with pytest.raises(anthropic.BadRequestError, match=r"too long: 30\d\d tokens > 2047 maximum"):
        server.anthropic().messages.create(model="m", messages=LONG, max_tokens=9)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2047 tokens"):
        client.chat.completions.create(model="m", messages=LONG)
    with refused(openai.BadRequestError, "context_length_exceeded"):
        client.responses.create(model="m", input=LONG)
    with refused(openai.APIError, "context_length_exceeded"):
        list(client.responses.create(model="m", input=LONG, stream=True))
    text = httpx.post(f"{server.url}/v1/responses", json={"input": LONG, "stream": True}).text
    last = json.loads(text.rpartition("data: ")[2])
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    error = httpx.post(f"{server.url}/completion", json={"prompt": "a" * 3000}).json()["error"]
    assert (error["type"], error["n_prompt_tokens"]) == ("exceed_context_size_error", 3001)


@pytest.mark.parametrize("thinking", ["adaptive", "between_tools"])
def test_claude_codes_turns_come_from_the_cache(server, thinking):
    """In the shape that its gateway protocol describes."""

    def ask(messages, turn):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={turn};"
        kept = {"cache_control": {"type": "ephemeral"}}
        with server.anthropic().beta.messages.stream(
            model="claude-any",
            max_tokens=32_000,
            betas=["context-management-2025-06-27", "interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": text} | kept for text in (billing, thinking * 30)],
            messages=messages,
            tools=[{"name": its["name"], "input_schema": its["parameters"]} for its in TOOLS],
            thinking={"type": thinking},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "u"},
        ) as stream:
            return stream.get_final_message()

    first = ask(messages := [{"role": "user", "content": "calls"}], 1)
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "Sun"}
        for block in first.content
        if block.type == "tool_use"
    ]
    assert len(results) == (2 if thinking == "adaptive" else 0)
    said = [block.model_dump(exclude_none=True) for block in first.content] or "Hm."
    messages += [
        {"role": "assistant", "content": said},
        {"role": "user", "content": results or "?"},
    ]
    second = ask([*messages, {"role": "system", "content": "Be brief."}], 2)
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > prompt - 16


def test_an_idle_stream_has_its_protocols_own_heartbeat(scripted, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import {wire.__name__} as wire; wire.KEEP_ALIVE_SECONDS = 0.0001"
    )
    settings = "server.model_id=m", "engine.max_context=2048"
    with serving(scripted, tmp_path / "log", *settings, PYTHONPATH=str(tmp_path)) as server:
        asked = {"model": "m", "input": "a" * 1900}
        with server.client().responses.stream(**asked) as stream:
            events = list(stream)
        assert [event.type for event in events].count("response.in_progress") > 1
        assert [event.sequence_number for event in events] == list(range(len(events)))
        body = HI | {"max_tokens": 99, "stream": True}
        assert "event: ping" in httpx.post(f"{server.url}/v1/messages", json=body).text


def test_code_completion(server):
    def infill(**more):
        body = {"input_prefix": "f(", "prompt": "<|turn|>", "input_suffix": ")"} | more
        return httpx.post(f"{server.url}/infill", json=body).json()

    whole, gap = "a + b\n    more\n  less", "<|fim_prefix|>f(<|turn|><|fim_suffix|>)<|fim_middle|>"
    done = server.client().completions.create(model="m", prompt="f(<|turn|>", suffix=")")
    assert (done.choices[0].text, done.choices[0].finish_reason) == (whole, "stop")
    assert done.usage.prompt_tokens == len("f(<|turn|>)") + 4  # the spelling stays text
    assert infill(response_fields=["content", "prompt", "stop_type", "timings/predicted_n"]) == {
        "content": whole,
        "prompt": f"<s>{gap}",
        "stop_type": "eos",
        "timings/predicted_n": 4,
    }
    others = [{"filename": "far", "text": "x" * 2000}, {"filename": "a.py", "text": "b"}]
    expected = f"<s><|file_sep|>a.py\nb<|file_sep|>filename\n{gap}"
    assert infill(input_extra=others)["prompt"] == expected
    cut = infill(n_indent=4, samplers=["top_k", "infill"], top_k=1, t_max_predict_ms=9000)
    assert (cut["content"], cut["stop_type"]) == ("a + b\n    more\n  ", "limit")


def test_llama_cpps_completion_and_props(server):
    with httpx.Client(base_url=server.url) as client:
        body = {"prompt": "<|forever|>", "n_predict": 3, "n_probs": 2}
        done = client.post("/completion", json=body).json()
        assert (done["content"], done["stop_type"]) == ("la di la ", "limit")
        assert [len(its["top_logprobs"]) for its in done["completion_probabilities"]] == [2] * 3
        text = client.post("/completion", json=body | {"stream": True, "stop": ["i l"]}).text
        *pieces, last = map(json.loads, re.findall("data: (.*)", text))
        assert ("".join(its["content"] for its in pieces), last["stopping_word"]) == ("la d", "i l")
        several = client.post("/completion", json=body | {"prompt": ["a", [5, "<|result|>"]]})
        assert [its["content"] for its in several.json()] == ["", "It is sunny."]
        props = client.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (2048, 8)
    assert "<|turn|>" in props["chat_template"]


@pytest.mark.exhaustive
def test_codex(tmp_path):
    """With the guide's settings. It runs in a network namespace, which has only loopback."""
    codex = shutil.which("codex") or pytest.skip("it needs `npm install --global @openai/codex`")
    call = {"name": "exec_command", "arguments": {"cmd": "echo $((6 * 7)) > answer"}}
    calls = [f"<tool_call>{json.dumps(call)}</tool_call>".encode(), b"</s>"]
    model = save_scripted(tmp_path / "model", SCRIPTS | {"calls": calls}, context=2**17)
    guide = (ROOT / "docs" / "guides" / "agents.md").read_text()
    (home := tmp_path / ".codex").mkdir()
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    (home / "config.toml").write_text(quiet + re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    alone = [find_program("unshare"), "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    settings = "server.model_id=local", "server.port=8080", f"logging.request_jsonl={home / 'log'}"

    with serving(model, tmp_path / "log", *settings, through=alone) as server:

        def run(*words, stdin=""):
            within = ["nsenter", f"--net=/proc/{server.process.pid}/ns/net", codex, "exec"]
            flags = ["--json", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
            environment = {"HOME": str(tmp_path), "PATH": os.defpath}
            done = subprocess.run(
                [*within, *flags, *words],
                input=stdin,
                env=environment,
                cwd=tmp_path,
                capture_output=True,
                text=True,
                timeout=200,
            )
            print(done.stdout[-3000:], done.stderr[-1000:], file=sys.stderr)
            return [json.loads(line) for line in done.stdout.splitlines()]

        assert "It is sunny." in str(run("calls"))
        assert (tmp_path / "answer").read_text() == "42\n"
        assert run("resume", "--last", "again")[-1]["type"] == "turn.completed"
        events = map(json.loads, (home / "log").read_text().splitlines())
        *_, before, last = (its for its in events if its["event"] == "request_start")
        assert last["cached_tokens"] > before["prompt_tokens"] - 16
        assert "ran out of room" in str(run("-", stdin="a" * 70_000)[-1])
