"""Ranks in real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer.distributed import link, worker_group
from jaxinfer.distributed.messages import Fault, Hello
from jaxinfer.text import sandbox_server
from tests.distributed.test_modes import ENGINE, GREEDY, IDS, PROMPTS, greedy, save
from tests.serve.conftest import serving
from tests.support.adapters import save_adapter
from tests.support.hosts import free_port
from tests.support.oracle import load_oracle, oracle_logits

ASK = [{"role": "user", "content": "What is the capital of France?"}]


def marked(mark):
    """The processes with that in their environment, and the command line of each."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(mark).encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = (folder / "cmdline").read_text().split("\0")[:-1]
    return found


def ranks_and_node_0(mark):
    return [pid for pid, words in marked(mark).items() if sandbox_server.__name__ not in words]


def worker_of(mark, rank):
    return next(pid for pid, words in marked(mark).items() if words[-1:] == [f"--rank={rank}"])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_config(path, model, nodes, *lines):
    tables = [
        "[[distributed.nodes]]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in node.items())
        for node in nodes
    ]
    head = [f"model.path = {json.dumps(str(model))}", "engine.max_concurrency = 1", *lines]
    path.write_text("\n".join([*head, *tables]))
    return path


def test_two_processes_serve_smollm_until_the_one_behind_sshd_is_killed(
    smollm, sshd, cache, tmp_path
):
    mark, (address, path) = f"{tmp_path} $(false); 'mark'", sshd
    remote = {"id": 1, "ssh": address, "worker": str(Path(sys.executable).with_name("jaxinfer"))}
    remote |= {"environment.MARK": mark, "environment.JAXINFER_CACHE": str(cache)}
    lines = ["engine.prefill_chunk = 128", "engine.precision = 'exact'"]
    lines += ["distributed.parallel.tp = 2", "distributed.control_host = '127.0.0.1'"]
    config = write_config(tmp_path / "two.toml", smollm, [{"id": 0}, remote], *lines)
    with serving(config, tmp_path / "log", MARK=mark, PATH=path) as server:
        said, create = server.log.read_text(), server.client().chat.completions.create
        reply = create(model=smollm.name, messages=ASK, temperature=0, max_tokens=7)
        assert reply.choices[0].message.content == "The capital of France is Paris."
        assert "Compiled" not in server.log.read_text()[len(said) :]
        held = re.findall(r"Rank \d: .* ([\d.]+) MiB of weights", said)
        whole = (smollm / "model.safetensors").stat().st_size / 2**20
        assert [0.5 <= float(size) / whole < 0.56 for size in held] == [True, True]
        assert b"SSH_CONNECTION" in Path(f"/proc/{worker_of(mark, 1)}/environ").read_bytes()
        assert not any("MARK" in " ".join(words) for words in marked(mark).values())

        endless = {"stream": True, "extra_body": {"ignore_eos": True}}
        next(stream := create(model=smollm.name, messages=ASK, **endless))
        next(stream)
        os.kill(worker_of(mark, 1), signal.SIGKILL)
        with pytest.raises(openai.APIError, match="the engine has stopped: rank 1 on node 1"):
            list(stream)
        assert httpx.get(f"{server.url}/health").status_code == 503
        wait_until(lambda: ranks_and_node_0(mark) == [server.process.pid])


def test_killing_node_0_leaves_no_process(tiny, tmp_path):
    script = f"import jaxinfer; m = jaxinfer.load('{tmp_path}/a.toml'); print(flush=True); input()"
    write_config(tmp_path / "a.toml", tiny, [{"id": 0}], "distributed.parallel.pp = 2")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"MARK": (mark := f"{tmp_path} mark")}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as node:
        assert node.stdout.readline()
        assert len(ranks_and_node_0(mark)) == 3
        node.kill()
    wait_until(lambda: not marked(mark))


def test_replicas_do_all_that_one_process_does_until_one_falls_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_group, "SILENCE_SECONDS", 10)
    oracle = load_oracle(model := save(tmp_path / "model", "qwen2"))
    peft, mark = save_adapter(model, tmp_path / "lora"), f"{tmp_path} mark"
    nodes = [{"id": 0, "environment": {"MARK": mark}}]
    with jaxinfer.load(
        model,
        engine=ENGINE,
        distributed={"parallel": {"dp": 2}, "nodes": nodes, "shutdown_timeout": "1s"},
        adapters={"a": tmp_path / "lora"},
        speculative={"backend": "draft", "model": model},
    ) as llm:
        outs = llm.generate_batch(PROMPTS, logprobs=2, **GREEDY)
        assert [out.token_ids for out in outs] == greedy(oracle, PROMPTS)
        assert all(out.timings.accepted_tokens and out.logprobs[0].top for out in outs)
        assert all(scheduler.pool.free < 16 for scheduler in llm._processor.engine.schedulers)
        np.testing.assert_allclose(llm.logits(IDS, adapter="a"), oracle_logits(peft, IDS), 0, 1e-3)
        biased = llm.generate([1], regex="[ab]{5}", logit_bias={llm.tokenizer.encode("b")[0]: 99})
        assert biased.text == "bbbbb"

        os.kill(worker_of(mark, 1), signal.SIGSTOP)
        with pytest.raises(jaxinfer.Error, match="rank 1 on node 0 has been silent"):
            llm.generate_batch([[1], [2]], **GREEDY)
    assert not marked(mark)


@contextmanager
def by_hand(config, rank, *flags):
    command = [sys.executable, "-m", "jaxinfer", "worker", config, f"--rank={rank}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def external(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CLUSTER_KEY", "made-up")
    lines = [f"distributed.control_port = {free_port()}", "distributed.connect_timeout = '300s'"]
    return write_config(tmp_path / "a.toml", tiny, [{"id": 0, "worker": "external"}], *lines)


def test_no_external_worker_is_awaited_without_a_key(external, monkeypatch):
    monkeypatch.delenv("JAXINFER_CLUSTER_KEY")
    with pytest.raises(jaxinfer.Error, match="set JAXINFER_CLUSTER_KEY"):
        jaxinfer.load(external)


def test_a_worker_started_by_hand_works_and_ends_cleanly(external, llm):
    with by_hand(external, 0, "--set=engine.precision=exact") as worker:
        with jaxinfer.load(external, engine={"precision": "exact"}) as served:
            assert served.generate(IDS, **GREEDY).text == llm.generate(IDS, **GREEDY).text
        assert worker.wait(60) == 0


FAILING_ON_RANK_1 = """
import sys
from jaxinfer.loader import planning
from jaxinfer.cli import main
from jaxinfer.ops.reference import Reference

select = planning.select_backend
planning.select_backend = lambda *given, faults: Reference() if faults else select(*given)
planning.find_faults = lambda *_: {"matmul": "it hung"} if "--rank=1" in sys.argv else {}
main(sys.argv[1:])
"""


@pytest.mark.exhaustive
def test_a_kernel_that_fails_on_one_rank_is_dropped_by_all(tiny, tmp_path, caplog):
    (script := tmp_path / "worker").write_text(f"#!{sys.executable}{FAILING_ON_RANK_1}")
    script.chmod(0o755)
    nodes, lines = [{"id": 0, "worker": str(script)}], ["distributed.parallel.dp = 2"]
    config = write_config(tmp_path / "a.toml", tiny, nodes, *lines, "logging.level = 'info'")
    with jaxinfer.load(config):
        wait_until(lambda: len(re.findall(r"Rank \d: tiny on .*plain XLA", caplog.text)) == 2)


def test_a_worker_with_another_config_or_checkpoint_is_refused(external, tiny_copy):
    weights = load_file(file := tiny_copy / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1
    save_file(weights, file)
    for flag, message in [
        ("engine.kv_dtype=int8", "its engine.kv_dtype is 'int8', and that of node 0 is default"),
        (f"model.path={tiny_copy}", "rank 0 on node 0 is refused: its checkpoint is"),
    ]:
        with by_hand(external, 0, f"--set={flag}") as worker:
            with pytest.raises(jaxinfer.Error, match=message):
                jaxinfer.load(external)
            assert message in worker.stderr.read()
            assert worker.wait() == 1


def test_strangers_are_turned_away_and_another_version_is_refused(tiny):
    settings = jaxinfer.config.Settings()
    topology = jaxinfer.distributed.topology.topology_of(settings)
    workers = worker_group.WorkerGroup(
        settings.distributed, topology, "key", {"jaxinfer version": "2"}
    )

    def answer(frame):
        with socket.create_connection((workers.host, workers.port)) as connection:
            connection.sendall(frame)
            with suppress(link.Broken):
                return link.Link(connection).receive()

    assert answer(b"GET / HTTP/1.1\r\n\r\n") is None
    assert "another JAXINFER_CLUSTER_KEY" in answer(link.encode(Hello(0, "other", {}))).reason
    assert "not wanted" in answer(link.encode(Hello(1, "key", {}))).reason
    assert not workers.ended
    assert answer(link.encode(Hello(0, "key", {"jaxinfer version": "1"}))) == Fault(
        "rank 0 on node 0 is refused: its jaxinfer version is 1, and that of node 0 is 2"
    )
    workers.close()


@pytest.mark.parametrize(
    ("worker", "message"),
    [
        ("external", "rank 0 on node 0 did not connect .* within distributed.connect_timeout"),
        ("/no/such/worker", "cannot start rank 0: /no/such/worker: No such file"),
        ("ls", "rank 0 on node 0 has exited with status 2: "),
    ],
)
def test_a_worker_that_never_comes(tiny, monkeypatch, worker, message):
    monkeypatch.setenv("JAXINFER_CLUSTER_KEY", "made-up")
    asked = {"nodes": [{"id": 0, "worker": worker}], "control_port": free_port()}
    asked["connect_timeout"] = "200ms" if worker == "external" else "60s"
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(tiny, distributed=asked)
