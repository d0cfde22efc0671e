"""The engine does not wait for a slow grammar, and the reply is the same."""

import threading
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from itertools import count

import pytest

import jaxinfer
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.text import grammars
from tests.engine.test_loop import BLOCK_BYTES, wait_until_idle
from tests.support.tiny import HYBRIDS, save_tiny

ASKED = {"regex": "(ab|cd|[e-k]){20}", "temperature": 1, "seed": 5, "n": 3, "logprobs": 0}


def slow_from(monkeypatch, first):
    calls, usual = count(), grammars.Sandbox.has_answered
    monkeypatch.setattr(grammars, "PATIENCE", 60)
    monkeypatch.setattr(
        grammars.Sandbox, "has_answered", lambda *given: next(calls) < first and usual(*given)
    )


def replies(llm):
    out = llm.generate("ab" * 40, **ASKED)
    each = [out, *out.others]
    return [r.token_ids for r in each], [p.logprob for r in each for p in r.logprobs]


@pytest.mark.parametrize("is_hybrid", [False, True], ids=["dense", "hybrid with drafts"])
def test_a_reply_is_the_same_wherever_its_grammar_turns_slow(llm, tmp_path, monkeypatch, is_hybrid):
    if is_hybrid:
        family, config = HYBRIDS["qwen3_5"]
        model, drafts = save_tiny(tmp_path / "hybrid", family, **config), {"backend": "ngram"}
        llm = jaxinfer.load(model, engine={"precision": "exact"}, speculative=drafts)
    tokens, logprobs = replies(llm)
    for first in (0, 1, 11, 40):
        with monkeypatch.context() as patch:
            slow_from(patch, first)
            assert replies(llm) == (tokens, pytest.approx(logprobs, abs=1e-3))
    wait_until_idle(llm)


def test_others_go_on_while_a_mask_is_awaited(llm, monkeypatch):
    is_awaited, may_come, usual = threading.Event(), threading.Event(), grammars._Grammar.choices

    def mask(*given):
        is_awaited.set()
        assert may_come.wait(60)
        return usual(*given)

    slow_from(monkeypatch, 2)
    monkeypatch.setattr(grammars._Grammar, "choices", mask)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(llm.generate, "hi", regex="a{9}")
        assert is_awaited.wait(60)
        assert len(llm.generate("hi", max_tokens=20, ignore_eos=True).token_ids) == 20
        assert not slow.done()
        may_come.set()
        assert slow.result().text == "a" * 9


@pytest.mark.parametrize(
    "room", [{"context_capacity": 5 * BLOCK_BYTES}, {"max_concurrency": 1}], ids=["pool", "rows"]
)
def test_a_paused_request_keeps_its_place(tiny, monkeypatch, room):
    def noting(scheduler, *given, usual=Scheduler.schedule):
        planned = usual(scheduler, *given)
        running.append(len(scheduler.running))
        return planned

    running = []
    slow_from(monkeypatch, 0)
    monkeypatch.setattr(Scheduler, "schedule", noting)
    with jaxinfer.load(tiny, engine={"precision": "exact", "max_context": 320} | room) as llm:
        outs = llm.generate_batch([[1] * 220, [2] * 220], regex="a{60}")
        assert [out.text for out in outs] == ["a" * 60] * 2
        assert (llm._processor.engine.usage.preemptions, max(running)) == (0, 1)


def test_a_mask_that_fails_aside_fails_its_request(llm, monkeypatch):
    monkeypatch.setattr(grammars, "SLOWEST_MASK", 0.1)
    with pytest.raises(jaxinfer.Error, match="mask for grammar needs more than"):
        llm.generate("hi", grammar='root ::= [bc] more\nmore ::= "a" more')
    wait_until_idle(llm)


def test_a_scripts_own_classes_reach_a_sandbox(llm):
    label = StrEnum("Label", ["good", "bad"], module="__main__")
    extra = {"chat_template_kwargs": {"unused": lambda: label}}
    assert llm.generate("hi", choice=list(label), **extra).text in ("good", "bad")
    assert llm.generate("hi", json_schema={"enum": list(label)}).text in ('"good"', '"bad"')
