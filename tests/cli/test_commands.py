import json
import os
import socket
import subprocess
import sys

import pytest

EXACT = "--set=engine.precision=exact"


def test_run_prints_the_answer(command, tiny, llm):
    expected = llm.generate("hi", max_tokens=7)
    flags = ["--prompt", "hi", "--max-tokens", 7, EXACT, "--set", "cli.print_token_ids=true"]
    code, out, err = command("run", tiny, *flags)
    assert (code, out) == (0, expected.text + "\n")
    assert err.splitlines()[-1].split() == list(map(str, expected.token_ids))


def test_run_takes_messages_from_its_config_unless_given_a_prompt(command, tiny, llm, tmp_path):
    messages = [{"role": "system", "content": "é"}, {"role": "user", "content": "b"}]
    (tmp_path / "m.json").write_text(json.dumps(messages), "utf-8-sig")
    config = tmp_path / "c.toml"
    config.write_text(f'model.path = "{tiny}"\ncli.messages = "m.json"\ngeneration.max_tokens = 6')
    for flags, prompt in [([], messages), (["--prompt=x"], "x")]:
        expected = llm.generate(prompt, max_tokens=6).text
        assert command("run", config, EXACT, *flags)[1] == expected + "\n"


@pytest.mark.usefixtures("cold_cache")
def test_convert_then_compile_then_run_compiles_nothing(command, tiny, tmp_path, caplog):
    assert command("convert", tiny, tmp_path / "out")[0] == 0
    flags = ["--set=engine.max_concurrency=2", "--set=logging.level=debug"]
    code, out, _ = command("compile", tmp_path / "out", *flags)
    assert code == 0
    assert "decode x2" in out
    assert "Compiled prefill 512" in caplog.text
    caplog.clear()
    assert command("run", tmp_path / "out", "--prompt=hi", "--max-tokens=3", *flags)[0] == 0
    assert "Compiled" not in caplog.text


def test_bench(command, tiny):
    flags = ["--prompt-tokens=100", "--tokens=9", "--requests=3", "--repeat=1"]
    figures = json.loads(command("bench", tiny, *flags, "--json")[1])
    assert figures["prefill_tokens_per_s"] * figures["time_to_first_token_s"] == pytest.approx(100)
    assert min(figures["decode_tokens_per_s"], figures["decode_gb_per_s"]) > 0
    assert figures["peak_memory_bytes"] > figures["weight_bytes"] > 0
    assert "decode of 3 x 9" in command("bench", tiny, *flags)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "/no/such/model", "--prompt=hi"], "/no/such/model: No such file"),
        (["run", "TINY"], "give a prompt, as an argument"),
        (["run", "TINY", "--prompt", "x" * 600], "engine.max_context allows 512"),
        (["compile", "TINY", "--set=engine.thread=1"], "did you mean engine.threads?"),
        (["compile", "TINY", "--set=engine.device=99"], "engine.device is 99"),
        (["bench", "TINY", "--prompt-tokens=600"], "needs engine.max_context of 602"),
        (["convert", "TINY", "TINY"], "already exists"),
        (["serve", "missing.toml"], "cannot read missing.toml"),
    ],
)
def test_a_mistake_exits_2_with_one_message(command, tiny, arguments, message):
    code, out, err = command(*(tiny if word == "TINY" else word for word in arguments))
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_a_busy_port_is_reported_before_the_model_loads(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        code, _, err = command("serve", tmp_path, "--port", busy.getsockname()[1])
    assert code == 2
    assert "Address already in use" in err


def test_a_server_that_could_answer_nothing_does_not_start(command, tiny_copy):
    (tiny_copy / "chat_template.jinja").write_text("{% if %}")
    code, _, err = command(
        "serve", tiny_copy, "--set=server.port=0", "--set=engine.max_concurrency=1"
    )
    assert code == 2
    assert "chat template is not valid" in err


def test_a_model_that_the_hub_cannot_provide():
    command = [sys.executable, "-m", "jaxinfer", "run", "nobody/nothing", "--prompt=hi"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "nobody/nothing is not a local path, and the Hugging Face Hub" in done.stderr
