"""Interrupts, forks, and running out of what the system gives."""

import errno
import gc
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice

import jax
import pytest

import jaxinfer
from jaxinfer.engine.engine import Engine
from jaxinfer.runtime.runner import Runner
from tests.engine.test_loop import wait_until_idle
from tests.support.scripted import HELLO


def python(script, *arguments, **how):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **how)


# Sends itself a signal at the first audit event whose text has the given words.
SIGNALLED = """
import os, sys
number, words, *arguments = sys.argv[1:]
pending = [int(number)]

def hook(event, given):
    if pending and event in ("import", "open", "os.rename") and words in f"{event} {given[0]}":
        os.kill(os.getpid(), pending.pop())

sys.addaudithook(hook)
from jaxinfer.cli import main
main(arguments)
"""


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGINT, "import numpy"),
        (signal.SIGINT, "import jaxlib._jax"),
        (signal.SIGINT, ".jaxinfer-partial-"),
        (signal.SIGTERM, "_METADATA"),
    ],
)
def test_a_signal_ends_a_command_quietly_and_leaves_nothing(tiny, tmp_path, number, moment):
    done = python(SIGNALLED, int(number), moment, "convert", tiny, tmp_path / "out")
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (-number, "", [])


def test_a_command_ends_even_if_its_interrupt_is_swallowed():
    script = """
import signal, time
from jaxinfer.platform import interrupts
interrupts._CLEAN_UP_SECONDS = 0.1
with interrupts.ending_the_process():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        time.sleep(100)
"""
    assert python(script).returncode == 130


def test_sigterm_ends_a_chat_at_its_prompt(tiny):
    command = [sys.executable, "-m", "jaxinfer", "chat", tiny]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        chat.stdin.write(b"/help\n")
        chat.stdin.flush()
        list(islice((line for line in chat.stderr if line.startswith(b"Ctrl-C")), 2))
        chat.terminate()
        assert (chat.wait(), chat.stderr.read()) == (-signal.SIGTERM, b"")


def test_a_name_is_no_shortage(tmp_path):
    with pytest.raises(jaxinfer.Error, match="No such file"):
        jaxinfer.load(tmp_path / "out of memory")


def test_a_signal_that_was_ignored_stays_so():
    script = """
import signal
from jaxinfer.platform import interrupts
signal.signal(signal.SIGHUP, signal.SIG_IGN)
with interrupts.ending_the_process():
    signal.raise_signal(signal.SIGHUP)
"""
    assert python(script).returncode == 0


def within_the_collectors_callback():
    gc.callbacks.append(lambda phase, _: phase == "stop" and signal.raise_signal(signal.SIGINT))
    gc.collect(0)
    gc.callbacks.pop()


def within_a_library_that_clears_errors():
    with suppress(BaseException):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "interrupt", [within_the_collectors_callback, within_a_library_that_clears_errors]
)
def test_an_interrupt_is_not_lost_or_repeated(reciter, monkeypatch, interrupt):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "jaxinfer.frontend.processor.attached", lambda prompt, *_: interrupt() or prompt
        )
        reciter.generate("forever", n=8, temperature=0)
    wait_until_idle(reciter)
    assert reciter.generate("hi").text == HELLO
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_callers_own_generator_may_end_on_an_interrupt(reciter):
    def prompts():
        with suppress(KeyboardInterrupt):
            yield "hi"
            signal.raise_signal(signal.SIGINT)
            yield "forever"

    assert [out.text for out in reciter.generate_batch(map(str, prompts()))] == [HELLO]
    time.sleep(0.05)  # for one that was sent again


def test_a_request_that_was_interrupted_as_it_was_submitted_does_not_run_on(reciter, monkeypatch):
    def submit(*given, real=Engine.submit):
        real(*given)
        raise KeyboardInterrupt

    engine = reciter._processor.engine
    before = engine.counters.generated_tokens
    monkeypatch.setattr(Engine, "submit", submit)
    with pytest.raises(KeyboardInterrupt):
        reciter.generate("forever", temperature=0)
    while any(engine._loops[0].open.values()):
        time.sleep(0.01)
    assert engine.counters.generated_tokens - before < 4000


FORKING = """
import multiprocessing, sys, jaxinfer

def ask(how):
    try:
        return eval(how).finish_reason
    except jaxinfer.Error as error:
        return str(error)

def in_child(how):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(ask, [how]))

by_name = "jaxinfer.generate(sys.argv[1], 'hi', max_tokens=1)"
in_child(by_name)
llm = jaxinfer.load(sys.argv[1])
stream = llm.stream("hi")
for how in by_name, "llm.generate('hi')", "next(stream)":
    in_child(how)
print(ask("llm.generate('hi', max_tokens=1)"))
"""


def test_a_forked_child_runs_a_model_unless_jax_had_started(tiny):
    before, *after, parent = python(FORKING, tiny).stdout.splitlines()
    assert (before, parent) == ("length", "length")
    assert ['get_context("spawn")' in said for said in after] == [True] * 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (MemoryError(), "out of memory"),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), "out of memory"),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "out of open files"),
        (RuntimeError("can't start new thread"), "cannot start a thread"),
    ],
)
@pytest.mark.parametrize("during", ["load", "_launch"])
def test_a_shortage_is_one_message(command, tiny, monkeypatch, caplog, fault, message, during):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(Runner, during, fail)
    status, _, err = command("run", tiny, "--prompt=hi")
    assert (status > 0, message in err, len(err.splitlines())) == (True, True, 1)
    assert "Traceback" not in caplog.text


def test_xlas_own_report_of_a_shortage_is_known(tiny, monkeypatch):
    monkeypatch.setattr(Runner, "load", lambda *_, **__: jax.numpy.ones(2**50).sum().item())
    try:
        jaxinfer.load(tiny)
    except jaxinfer.Error as error:
        assert str(error).startswith("out of memory")
        with pytest.raises(jaxinfer.Error, match="No such file"):  # a retry has its own cause
            jaxinfer.load("/no/such/model")
    else:
        pytest.fail("a petabyte was allocated")


@pytest.mark.parametrize("files", [5, 10])
def test_too_few_open_files(tiny, files):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_NOFILE}, ({files}, {files}))"
    done = python(f"{limit}; from jaxinfer.cli import main; main()", "run", tiny, "--prompt=hi")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "out of open files" in done.stderr
