import io
import json
import sys
from importlib.metadata import version

import pexpect
import pytest

from jaxinfer.frontend.processor import Processor
from tests.support.scripted import CALLS, HELLO, THOUGHT, TOOLS


@pytest.fixture
def config(scripted, tmp_path):
    def write(text):
        (path := tmp_path / "c.toml").write_text(f'model.path = "{scripted}"\n{text}')
        return path

    return write


@pytest.mark.parametrize(
    ("piped", "arguments", "prompt"),
    [
        (b"", ["hi"], "hi"),
        (b"a text\n", [], "a text"),
        ("é\r\nb\r\n".encode("utf-16"), ["Sum it up"], "é\nb\n\nSum it up"),
        ("é".encode("utf-8-sig"), ["-"], "é"),
        (b"for the next command", ["--prompt", "hi"], "hi"),
    ],
)
def test_the_prompt_is_an_argument_after_any_piped_text(
    command, scripted, config, monkeypatch, piped, arguments, prompt
):
    def note(processor, given, options, usual=Processor.prepare):
        prompts.append(given)
        return usual(processor, given, options)

    prompts = []
    monkeypatch.setattr(Processor, "prepare", note)
    for source in ([scripted], ["--config", config("")], ["--config", config(""), scripted]):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        if arguments or len(source) < 3:
            assert command("run", *source, *arguments)[:2] == (0, f"{HELLO}\n")
            assert prompts.pop() == prompt


def test_named_flags_set_their_keys(command, tiny, monkeypatch, caplog):
    served = []
    monkeypatch.setattr("jaxinfer.serve.server.serve", lambda its, _: served.append(its))
    flags = "--host=::1", "--port=9", "--max-model-len=99", "--threads=1", "--quantize=int8"
    assert command("serve", tiny, *flags)[0] == 0
    server, engine, model = (getattr(*served, name) for name in ("server", "engine", "model"))
    given = server.host, server.port, engine.max_context, engine.threads, model.quantize
    assert given == ("::1", 9, 99, 1, "int8")
    assert len(caplog.messages) == 6  # those that were set
    assert "up to 99 a request" in command("inspect", tiny, "--max-context", 99)[1]
    assert command("--version")[1] == f"jaxinfer {version('jaxinfer')}\n"
    assert "--max-context" in command("transcribe", "-h")[1]


def test_the_answer_goes_to_stdout_and_all_else_to_stderr(command, scripted, reciter, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hi")))
    ids = " ".join(map(str, reciter.generate("hi").token_ids))
    expected = (0, f"{HELLO}\n", f"{THOUGHT}\n{ids}\n")
    assert command("run", scripted, "--prompt=-", "--print-token-ids") == expected
    assert command("run", scripted, "--prompt=hi", "--no-thinking") == (0, f"{HELLO}\n", "")
    assert command("run", scripted, "--prompt=hi", "--raw-output")[1].startswith("<think>")
    cue = reciter.tokenizer.encode("<|result|>")[0]
    assert command("run", scripted, f"--prompt-ids=1, {cue}")[1] == "It is sunny.\n"


def test_sampling_flags(command, tiny, llm):
    options = {
        "temperature": 1.5,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0.01,
        "seed": 2**64 - 1,
        "max_tokens": 30,
    }
    options |= {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    out = command("run", tiny, "--prompt=hi", "--set=engine.precision=exact", *flags)[1]
    assert out == llm.generate("hi", **options).text + "\n"


def test_spec_none_drops_all_of_the_configs_speculation(command, tiny):
    asked = "run", tiny, "--prompt=Hi", "--max-tokens=3", "--set=speculative.draft_tokens=9"
    assert command(*asked, "--spec=mtp")[0] == 2
    assert command(*asked, "--spec=none")[0] == 0


def test_stop_flags_replace_the_files(command, config):
    path = config('cli.prompt = "hi"\ncli.stop = ["llo"]')
    answers = [
        command("run", path, *flags)[1]
        for flags in ([], ["--stop=zz", "--stop= <b>"], ["--clear-stops"])
    ]
    assert answers == ["He\n", "Hello\n", f"{HELLO}\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_constraint_flag_replaces_the_files(command, config, tmp_path, encoding):
    (tmp_path / "g.gbnf").write_text('root ::= "é" x\nx ::= "!"\n', encoding, newline="\r\n")
    (tmp_path / "s.json").write_text('{"const":\n"é"}', encoding, newline="\r\n")
    path = config('cli.prompt = "hi"\n[cli.constraint]\nkind = "grammar"\ngrammar_file = "g.gbnf"')
    flags = [[], [f"--json-schema={tmp_path / 's.json'}"], ["--regex="], ["--choice=a"]]
    assert [command("run", path, *flag)[1] for flag in flags] == ["é!\n", '"é"\n', "\n", "a\n"]
    assert command("run", path, "--json-object", "--max-tokens=6")[1].startswith("{")


def test_a_messages_file_with_tools(command, config, tmp_path):
    asked = {"messages": [{"role": "user", "content": "calls"}], "tools": TOOLS}
    (tmp_path / "m.json").write_text(json.dumps(asked))
    text, *calls = command("run", config('cli.prompt = "hi"'), "--messages", tmp_path / "m.json")[
        1
    ].splitlines()
    functions = [json.loads(call)["function"] for call in calls]
    assert (text, [(f["name"], json.loads(f["arguments"])) for f in functions]) == (
        "Looking.",
        CALLS,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--regex=a", "--choice=b"], "only one of"),
        (["--set=cli.constraint.regex=a"], 'kind = "regex" go together'),
        (["--grammar=/no/such.gbnf"], "cannot read cli.constraint.grammar_file"),
        (["--no-thinking", "--thinking-budget=9"], "thinking_budget"),
        (["--top-p=2"], "top_p = 2"),
        (["--prompt-ids=1"], "only one of"),
    ],
)
def test_a_mistake(command, scripted, flags, message):
    code, out, err = command("run", scripted, "--prompt=hi", *flags)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_in_a_terminal_ctrl_c_stops_only_the_reply(scripted):
    flags = ["-m", "jaxinfer", "chat", str(scripted), "--set=engine.max_context=32768"]
    with pexpect.spawn(sys.executable, flags, encoding="utf-8", timeout=120) as terminal:
        terminal.expect_exact("> ")
        terminal.sendline("forever")
        terminal.expect_exact("la di la di")
        terminal.sendintr()
        for expected in ("[stopped]", "> "):
            terminal.expect_exact(expected)
        terminal.sendline("hi")
        for expected in ("Pondering", HELLO, "tokens/s]", "> "):
            terminal.expect_exact(expected)
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
