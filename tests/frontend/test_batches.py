"""Batches in Python: errors by row, results as they end, and grammars that rows share."""

import gc
import weakref
from itertools import count, islice

import pytest

import jaxinfer
from jaxinfer.engine.jobs import Generation
from jaxinfer.errors import ContextLengthError, EngineError
from jaxinfer.frontend import shared_grammars
from jaxinfer.text import grammars
from jaxinfer.text.sandbox import Overrun
from tests.engine.test_loop import wait_until_idle

BRIEF = {"max_tokens": 4, "ignore_eos": True}
GOOD, LONG = [[n, n + 1] for n in range(40)], [1] * 600
GUIDED = {"regex": "(ab|cd|[e-k]){6}", "temperature": 1}
SEEDS = [{"seed": seed} for seed in range(24)]


def unordered(llm, *arguments, **options):
    return [its for _, its in sorted(llm.as_completed(*arguments, **options), key=lambda x: x[0])]


def in_order(llm, *arguments, **options):
    return llm.generate_batch(*arguments, **options)


each_way = pytest.mark.parametrize("run", [in_order, unordered])


@pytest.fixture(scope="module")
def alone(llm):
    return [llm.generate(prompt, **BRIEF).token_ids for prompt in GOOD]


@pytest.fixture(scope="module")
def guided_alone(llm):
    return [llm.generate("hi", **GUIDED, **own).text for own in SEEDS]


def test_an_error_names_its_row_before_any_work(llm):
    steps = llm._processor.engine.counters.steps
    with pytest.raises(ContextLengthError, match=r"^prompts\[40\]: the prompt has 600") as raised:
        llm.generate_batch([*GOOD, LONG, []], **BRIEF)
    assert (raised.value.index, raised.value.tokens) == (40, 600)
    assert llm._processor.engine.counters.steps == steps


@each_way
def test_bad_rows_give_their_errors_and_the_rest_finish(llm, alone, run):
    options = [None, None, {"max_token": 1}, 5, {"n": 2, "temperature": 1}, *[{}] * 40]
    outs = run(llm, [LONG, None, [1], [1], [1], *GOOD], options, errors="return", **BRIEF)
    causes = ["600 tokens", "a prompt is a string", "did you mean max_tokens", "must be a dict"]
    for index, cause in enumerate(causes):
        assert isinstance(error := outs[index], jaxinfer.Error) and cause in str(error)
        assert str(error).startswith(f"prompts[{error.index}]: ") and error.index == index
    assert len(outs[4].others) == 1
    assert [out.token_ids for out in outs[5:]] == alone


@each_way
def test_a_row_that_fails_as_it_runs(llm, alone, run, monkeypatch):
    def take(job, *given, usual=Generation._take):
        if list(job.request.prompt) == GOOD[3]:
            raise EngineError("it broke")
        usual(job, *given)

    monkeypatch.setattr(Generation, "_take", take)
    outs = run(llm, GOOD, errors="return", **BRIEF)
    assert str(outs.pop(3)) == "prompts[3]: it broke"
    assert [out.token_ids for out in outs] == alone[:3] + alone[4:]
    with pytest.raises(EngineError, match=r"prompts\[3\]: it broke"):
        run(llm, GOOD, **BRIEF)
    wait_until_idle(llm)


@pytest.mark.parametrize("method", ["generate_batch", "as_completed"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "hi"}, "list of prompts, not str"),
        ({"prompts": ["hi"], "errors": "ignore"}, '"raise" or "return"'),
        ({"prompts": ["hi"], "errors": "return", "temperature": -1}, "^temperature"),
        ({"prompts": ["hi"], "options": [{}, {}]}, "each of 1 prompts"),
    ],
)
def test_a_mistake_in_the_call_raises_at_once(llm, method, arguments, message):
    with pytest.raises(jaxinfer.Error, match=message):
        getattr(llm, method)(**arguments)


def test_an_endless_input_is_read_lazily_and_nothing_is_kept(llm):
    numbers, seen = count(), weakref.WeakValueDictionary()
    results = llm.as_completed(([n % 200] for n in numbers), **BRIEF)
    for index, completion in islice(results, 200):
        seen[index] = completion
    gc.collect()
    assert len(seen) <= 16 and next(numbers) <= 200 + 16
    results.close()
    wait_until_idle(llm)


def broken_input():
    yield from GOOD[:20]
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("prompts", "options", "kind", "message"),
    [
        (lambda: [*GOOD[:20], LONG, *GOOD], None, jaxinfer.Error, r"prompts\[20\]"),
        (broken_input, None, OSError, "the disk is gone"),
        (lambda: iter(GOOD), [{}] * 20, jaxinfer.Error, "a dict for each of the prompts"),
    ],
)
def test_all_rows_before_an_error_are_given(llm, alone, prompts, options, kind, message):
    done = {}
    with pytest.raises(kind, match=message):
        for index, completion in llm.as_completed(prompts(), options, **BRIEF):
            done[index] = completion.token_ids
    assert done == dict(enumerate(alone[:20]))


def test_a_closed_model_is_no_rows_error(tiny):
    with jaxinfer.load(tiny, engine={"precision": "exact"}) as own:
        next(results := own.as_completed(GOOD, errors="return", **BRIEF))
    with pytest.raises(jaxinfer.Error, match=r"^the model has been closed"):
        list(results)


def count_calls(monkeypatch, owner, name):
    calls, usual = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or usual(*given))
    return calls


@each_way
def test_rows_share_a_grammar_and_its_masks(llm, guided_alone, run, monkeypatch):
    monkeypatch.setattr(grammars, "PATIENCE", 60)
    compiled = count_calls(monkeypatch, grammars.Grammars, "_compile")
    asked = count_calls(monkeypatch, grammars._Grammar, "_ask")
    assert [out.text for out in run(llm, ["hi"] * 24, SEEDS, **GUIDED)] == guided_alone
    assert len(compiled) == 1 and len(set(guided_alone)) > 20
    asked.clear()
    assert {out.text for out in run(llm, GOOD, choice=["yes", "no"])} <= {"yes", "no"}
    assert 0 < len(asked) <= len("yes" + "no")


def test_the_order_of_properties_tells_schemas_apart(llm):
    fields = {"a": {"const": 1}, "b": {"const": 2}}
    schemas = [
        {"properties": dict(its), "required": ["a", "b"], "type": "object"}
        | {"additionalProperties": False}
        for its in (fields.items(), reversed(fields.items()))
    ]
    outs = llm.generate_batch(["hi"] * 2, [{"json_schema": its} for its in schemas])
    assert [[*out.parsed] for out in outs] == [["a", "b"], ["b", "a"]]


@pytest.mark.parametrize("trouble", ["overrun", "slow", "old"])
def test_rows_outlive_their_grammars_sandbox(llm, guided_alone, monkeypatch, trouble):
    questions, usual = count(), grammars._Grammar._ask

    def ask(grammar, number):
        if next(questions) == 30:
            if trouble == "overrun":
                grammar._sandbox._end(Overrun, "too slow")
            elif trouble == "slow":
                grammar._credit = -1
        usual(grammar, number)

    monkeypatch.setattr(grammars._Grammar, "_ask", ask)
    if trouble == "old":
        monkeypatch.setattr(shared_grammars, "_ROWS_A_SANDBOX", 10)
    compiled = count_calls(monkeypatch, grammars.Grammars, "_compile")
    assert [out.text for out in llm.generate_batch(["hi"] * 24, SEEDS, **GUIDED)] == guided_alone
    assert 1 < len(compiled) < 16


def test_only_the_row_that_overruns_a_grammar_fails(llm, guided_alone, monkeypatch):
    def ask(matcher, mask_of, usual=shared_grammars._SharedMatcher._ask):
        if list(matcher._tokens) == fatal:
            matcher._caught_up()._grammar._sandbox._end(Overrun, "too slow")
        return usual(matcher, mask_of)

    fatal = llm.generate("hi", **GUIDED, seed=5).token_ids[:-1]
    monkeypatch.setattr(shared_grammars._SharedMatcher, "_ask", ask)
    outs = llm.generate_batch(["hi"] * 24, SEEDS, errors="return", **GUIDED)
    assert [getattr(out, "text", str(out)) for out in outs] == [
        f"prompts[{n}]: too slow" if text == guided_alone[5] else text
        for n, text in enumerate(guided_alone)
    ]
