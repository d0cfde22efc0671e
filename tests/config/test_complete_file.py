"""The public example of the schema runs as it stands, and so does each choice that it offers."""

import json
import re
import sys
from pathlib import Path

import pytest
from scipy.special import log_softmax

import jaxinfer
from tests.models.test_flagships import save
from tests.serve.conftest import serving
from tests.support.oracle import load_oracle, oracle_logits
from tests.support.tiny import byte_tokenizer

pytestmark = pytest.mark.usefixtures("hasty")

QUESTION = "Explain sparse attention briefly."
PROMPT = [{"role": "user", "content": QUESTION}]
FILES = {
    "answer.gbnf": 'root ::= "yes" | "no"',
    "answer.schema.json": '{"enum": [[1], [2]]}',
    "examples/cli/messages/text_smoke_zh.json": json.dumps([{"role": "user", "content": "你好"}]),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("flagships"), ("qwen4_exp", "glm5_next")
    return {name: save(root / name, name, max_position_embeddings=8192) for name in names}


@pytest.fixture
def write(data, models, tmp_path):
    """Writes the example for a model, with `edits` made. Each is a pattern and its replacement."""
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    def written(*edits, model="qwen4_exp"):
        text = (data.parent / "seeds" / "startup-config.toml").read_text()
        for pattern, new in [*edits, (r'"[^"]*\.ninfer"', f'"{models[model]}"')]:
            text, count = re.subn(pattern, new, text, flags=re.MULTILINE)
            assert count, pattern
        (tmp_path / "config.toml").write_text(text)
        return tmp_path / "config.toml"

    return written


def assert_serves(config, model, **environment):
    with serving(config, config.with_name("log"), **environment) as server:
        how = {"model": model.name, "temperature": 0, "max_tokens": 8, "logprobs": True}
        reply = server.client().chat.completions.create(messages=PROMPT, **how)
    ids = byte_tokenizer().encode(f"<|turn|>user: {QUESTION}</s><|turn|>assistant: ").ids
    expected = log_softmax(oracle_logits(load_oracle(model), ids)[-1]).max()
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=0.1)


def test_serve(write, models):
    assert_serves(write(), models["qwen4_exp"])


@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_run(write, models, command, key):
    edits = [("^prompt", "# prompt"), ("^# messages", "messages")] * (key == "messages")
    status, out, said = command("run", config := write(*edits), "--max-tokens=20")
    with jaxinfer.load(config) as llm:
        reply = llm.generate(QUESTION if key == "prompt" else "你好", max_tokens=20)
    assert (status, out) == (0, reply.text + "\n"), said


@pytest.mark.parametrize(
    ("kind", "key", "answer"),
    [
        ("grammar", "grammar_file", "yes|no"),
        ("json_schema", "json_schema_file", r"\[\s*[12]\s*\]"),
        ("json_object", None, r"(?s)\{.*"),
        ("regex", "regex", "(BUG|TASK)-[0-9]{4}"),
        ("choice", "choices", "positive|neutral|negative"),
    ],
)
def test_constraints(write, command, kind, key, answer):
    edits = [('^kind = "none"', f'kind = "{kind}"'), *[(f"^# {key} =", f"{key} =")] * bool(key)]
    status, out, said = command("run", write(*edits), "--max-tokens=40")
    assert status == 0, said
    assert re.fullmatch(answer, out.strip())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "mode"), [("qwen4_exp", "tp"), ("qwen4_exp", "ep"), ("glm5_next", "adp")]
)
def test_two_nodes(write, models, sshd, cache, model, mode):
    address, path = sshd
    edits = [
        (r"^# (?=\[+distributed)", ""),
        (r"(?s)^\[distributed\].*", lambda rest: re.sub(r"(?m)^# (?=\w+ = )", "", rest[0])),
        (r"user@192\.0\.2\.11", address),
        (r"192\.0\.2\.10", "127.0.0.1"),
        ("/opt/.*-worker", str(Path(sys.executable).with_name("jaxinfer"))),
        ("NCCL_SOCKET_IFNAME", f'JAXINFER_CACHE = "{cache}", NCCL_SOCKET_IFNAME'),
        (rf"^{mode} = \d", f"{mode} = 2"),
    ]
    assert_serves(write(*edits, model=model), models[model], PATH=path)
