"""`jaxinfer batch`. OpenAI's client has the types of the answers."""

import fcntl
import io
import json
import resource
import signal
import subprocess
import sys
import time

import pexpect
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import jaxinfer
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.served import Served
from tests.support.scripted import HELLO

pytestmark = pytest.mark.usefixtures("hasty")

CHAT = "/v1/chat/completions"


def row(id, url=CHAT, **body):
    usual = {"messages": [{"role": "user", "content": "hi"}]} if url == CHAT else {}
    return json.dumps({"custom_id": str(id), "method": "POST", "url": url, "body": usual | body})


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def ids_in(path):
    return sorted(int(result["custom_id"]) for result in results_in(path))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(command, scripted, tmp_path, out):
    def run(rows, *flags, model=scripted):
        data = rows if isinstance(rows, bytes) else "\n".join(rows).encode()
        (source := tmp_path / "in.jsonl").write_bytes(data)
        return command("batch", model, source, out, *flags)

    return run


def test_each_row_has_its_result_or_its_error(batch, out, scripted):
    long = [{"role": "user", "content": "a" * 600}]
    good = [
        row("chat"),
        row("named", model=scripted.name),
        row("typed", model=str(scripted)),
        row("bare", "/v1/completions", prompt="<|result|>"),
        row("response", "/v1/responses", input="hi"),
        row("cut", messages=long, truncate_prompt_tokens=20),
        row(
            "echo",
            "/v1/completions",
            prompt="abcdef",
            truncate_prompt_tokens=2,
            echo=True,
            max_tokens=0,
        ),
        row("schema", response_format={"type": "json_schema", "schema": {"const": 7}}),
    ]
    bad = [
        (row("long", messages=long), "long", 400, "context_length_exceeded"),
        (row("hot", temperature=-1), "hot", 400, "invalid_request_error"),
        (row("other", model="gpt-4o"), "other", 404, "model_not_found"),
        (row("vector", "/v1/embeddings", input="a"), "vector", 400, "invalid_request_error"),
        (row("stream", stream=True), "stream", None, "invalid_request"),
        (row("url", "/v1/load_lora_adapter"), "url", None, "invalid_url"),
        ('{"custom_id": "empty"}', "empty", None, "invalid_request"),
        (row("chat"), None, None, "duplicate_custom_id"),
        *[("{oops", None, None, "invalid_json_line")] * 2,
        ('{"a":' * 10**5, None, None, "invalid_json_line"),
        (row("key", **{"\ud800": 1}), None, None, "invalid_json_line"),
        ("[]", None, None, "invalid_request"),
    ]
    lines = good + [line for line, *_ in bad]
    flags = "--max-context=512", "--set=server.api_key=secret", "--set=logging.stats_interval=1ms"
    status, said, err = batch(lines, *flags)
    assert (status, said) == (0, f"{out}: 8 answered, 13 failed\n")
    assert " of 21 rows, " in err and "the first error is that of line" in err
    results = results_in(out)
    errors = sorted((its for its in results if its["error"]), key=lambda its: its["error"]["line"])
    assert [
        (its["custom_id"], (its["response"] or {}).get("status_code"), its["error"]["code"])
        for its in errors
    ] == [tuple(expected) for _, *expected in bad]
    bodies = {its["custom_id"]: its["response"]["body"] for its in results if not its["error"]}
    for name, text in [
        ("chat", HELLO),
        ("named", HELLO),
        ("typed", HELLO),
        ("cut", HELLO),
        ("schema", "7"),
    ]:
        assert ChatCompletion.model_validate(bodies[name]).choices[0].message.content == text
    assert bodies["cut"]["usage"]["prompt_tokens"] == 20
    assert Completion.model_validate(bodies["bare"]).choices[0].text == "It is sunny."
    assert bodies["echo"]["choices"][0]["text"] == "f"  # after BOS
    assert Response.model_validate(bodies["response"]).output_text == HELLO
    assert batch(lines, *flags)[:2] == (0, said) and results_in(out) == results


def test_embeddings(batch, out, poolers):
    text, url = "a b c d e f", "/v1/embeddings"
    rows = [row(0, url, input=[text, "b"]), row(1, url, input=text, truncate_prompt_tokens=4)]
    rows += [row(2, url, input="a " * 999, truncate_prompt_tokens=-1)]
    assert batch(rows, model=poolers["embed"])[1].endswith("3 answered, 0 failed\n")
    results = sorted(results_in(out), key=lambda its: its["custom_id"])
    whole, cut, _ = (CreateEmbeddingResponse.model_validate(r["response"]["body"]) for r in results)
    with jaxinfer.load(poolers["embed"]) as llm:
        for item, vector in zip(
            [*whole.data, *cut.data], llm.embed([text, "b", "a b"]), strict=True
        ):
            assert item.embedding == pytest.approx(vector, abs=1e-3)


def test_a_file_for_one_other_model_is_answered(batch, out, scripted, caplog):
    assert batch([row(n, model="gpt-4o-mini") for n in range(2)])[0] == 0
    assert {its["response"]["body"]["model"] for its in results_in(out)} == {scripted.name}
    assert "All rows ask for 'gpt-4o-mini'" in caplog.text


def test_however_the_input_is_saved_it_is_the_same(batch, command, scripted, out, monkeypatch):
    rows = [row(0), row(1).replace("hi", "é\u2028")]
    done = batch(("\r\n \r\n".join(rows) + "\r\n\r\n").encode("utf-8-sig"))
    assert done[1].endswith("2 answered, 0 failed\n")
    monkeypatch.setattr("jaxinfer.serve.batch.job.load_model", None)
    assert batch(rows[::-1]) == batch("\r\n".join(rows).encode("utf-16")) == (0, done[1], "")
    pipe = io.BytesIO("\n".join(rows).encode())
    pipe.seekable = lambda: False
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
    assert command("batch", scripted, "-", out)[:2] == done[:2]


def test_it_goes_on_from_any_byte(batch, out):
    rows = [row(n) for n in range(3)]
    batch(rows)
    whole = out.read_bytes()
    first = whole.index(b"\n") + 1
    for left in (whole[:5], whole[: first - 1], whole[: first + 90], whole[:first] + bytes(99)):
        out.write_bytes(left)
        assert batch(rows)[0] == 0 and ids_in(out) == [0, 1, 2]
        assert len(left) < first - 1 or out.read_bytes().startswith(whole[:first])
    assert batch([*rows, row(3)])[0] == 0 and ids_in(out) == [0, 1, 2, 3]


def test_it_leaves_other_results_alone(batch, command, out, scripted, tiny):
    batch(rows := [row(0), row(1)])
    ours = out.read_bytes() + b'{"id":"batch_'
    theirs = b'{"id":"batch_req_1","custom_id":"0","response":null,"error":null}\n'
    for content, given, model, message in [
        (ours, [row(0), row(1, seed=1)], scripted, "that the input does not have ('1')"),
        (ours, rows[:1], scripted, "that the input does not have"),
        (ours, rows, tiny, "is from another model"),
        (theirs, rows, scripted, "is from another model"),
        (b"my notes", rows, scripted, "is not a result"),
    ]:
        out.write_bytes(content)
        for flags in ([], ["--retry-errors"]):
            status, _, err = batch(given, *flags, model=model)
            assert (status, out.read_bytes()) == (2, content) and message in err
    out.write_bytes(ours)
    with out.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process is writing" in batch(rows)[2]
    source = out.with_name("in.jsonl")
    for files, message in [
        ([source, source], "is the input"),
        ([out, source], "has no request in OpenAI's Batch format: at line 1"),
        ([source, out.parent], "need a regular file"),
        ([source, out / "x"], "Not a directory"),
        ([out.with_name("none"), out], "No such file"),
        ([source], "name the file of requests"),
    ]:
        status, _, err = command("batch", scripted, *files)
        assert status == 2 and message in err
    assert (source.read_text(), out.read_bytes()) == ("\n".join(rows), ours)


def test_mended_rows_run_again_when_asked(batch, out):
    batch([row(0), row(1, temperature=-1), "{oops"])
    out.chmod(0o640)
    (answered,) = (its for its in results_in(out) if not its["error"])
    assert "--retry-errors" in batch(mended := [row(n) for n in range(3)])[2]
    assert batch(mended, "--retry-errors")[1].endswith("3 answered, 0 failed\n")
    assert (results_in(out)[0], ids_in(out), out.stat().st_mode & 0o777) == (
        answered,
        [0, 1, 2],
        0o640,
    )


def test_what_is_no_fault_of_a_row_is_not_its_result(batch, out, monkeypatch):
    def admit(served, usual=Served.admit):
        match next(script, None):
            case "busy":
                raise Refused(429, "server_overloaded", "not now")
            case "stop":
                served.loaded.engine.stop("the device is gone")
        return usual(served)

    monkeypatch.setattr(Served, "admit", admit)
    script, rows = iter(["busy", None]), [row(n) for n in range(4)]
    assert batch(rows[:2])[1].endswith("2 answered, 0 failed\n")
    script = iter(["stop"])
    assert batch(rows) == (1, "", "error: the device is gone\n") and ids_in(out) == [0, 1]


def test_a_full_disk(batch, out):
    batch((rows := [row(n) for n in range(40)])[:20])
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (out.stat().st_size * 3 // 2 + 50, hard))
    try:
        status, _, err = batch(rows)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert status == 2 and f"It has {len(ids_in(out))} results, and the same command goes on" in err
    assert batch(rows)[0] == 0 and ids_in(out) == [*range(40)]


@pytest.mark.exhaustive
def test_signals_lose_and_double_nothing(scripted, tmp_path, out):
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(row, range(900))))
    program, *arguments = words = [
        sys.executable,
        "-m",
        "jaxinfer",
        "batch",
        *map(str, (scripted, source, out)),
    ]
    out.touch()
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before, process = out.read_bytes(), subprocess.Popen(words, stderr=subprocess.PIPE)
        while out.stat().st_size < len(before) + 10**5:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=20)[1]
        assert process.returncode == -number
        assert out.read_bytes().startswith(before.rpartition(b"\n")[0])
    terminal = pexpect.spawn(program, arguments, timeout=300)
    terminal.expect(r"\d+ of 900 rows")
    terminal.expect("900 answered, 0 failed")
    assert ids_in(out) == [*range(900)]


@pytest.mark.exhaustive
def test_a_reranker_takes_both_its_routes(batch, out, poolers):
    rows = [
        row(0, "/v1/rerank", query="a", documents=["b"]),
        row(1, "/classify", input=[["a", "b"]]),
    ]
    assert batch(rows, model=poolers["rerank"])[1].endswith("2 answered, 0 failed\n")
    bodies = {its["custom_id"]: its["response"]["body"] for its in results_in(out)}
    (ranked,), (classified,) = bodies["0"]["results"], bodies["1"]["data"]
    assert [ranked["relevance_score"]] == pytest.approx(classified["probs"], abs=1e-3)
