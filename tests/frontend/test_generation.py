"""Each option of a request, through the Python API."""

import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jsonschema import Draft202012Validator, validate
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxinfer
from tests.conftest import ROOT, SMOLLM
from tests.engine.test_loop import wait_until_idle
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.schemas import SCHEMAS
from tests.support.scripted import CALLS, HELLO, THOUGHT, TOOLS
from tests.support.tiny import edit_json, save_tiny

PROMPT = random_ids(70)
SMALL = {
    "type": "object",
    "properties": {"a": {"enum": [1, "é"]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def oracle(tiny):
    return load_oracle(tiny)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.5}, {}),
        ({"no_repeat_ngram_size": 2}, {}),
        (
            {"logit_bias": {257: 9}, "min_tokens": 20},
            {"sequence_bias": {(257,): 9.0}, "min_new_tokens": 20},
        ),
    ],
)
def test_greedy_text_under_penalties_is_transformers(llm, oracle, ours, theirs):
    actual = llm.generate(PROMPT, max_tokens=80, **ours).token_ids
    assert actual == oracle_greedy(oracle, PROMPT, 80, **theirs or ours)
    assert actual != llm.generate(PROMPT, max_tokens=80).token_ids


def test_the_models_own_penalties_apply_unless_overridden(llm, tiny_copy):
    own = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    edit_json(tiny_copy / "generation_config.json", **own, min_length=len(PROMPT) + 30)
    options = {"max_tokens": 50, "logit_bias": {257: 20}}
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as other:
        out = other.generate(PROMPT, **options)
        assert out.token_ids == llm.generate(PROMPT, **options, **own, min_tokens=30).token_ids
        assert len(out.token_ids) == 31
        assert other.generate(PROMPT, **options, min_tokens=0).token_ids == [257]


def test_n_replies_follow_the_models_distribution(llm, oracle):
    outs = [
        llm.generate([7], n=100, max_tokens=1, temperature=0.9, top_k=12, seed=s) for s in range(10)
    ]
    assert [reply.index for reply in outs[0].others] == list(range(1, 100))
    seen = np.bincount([r.token_ids[0] for out in outs for r in (out, *out.others)], minlength=261)
    best = np.argsort(logits := oracle_logits(oracle, [7])[0].astype(float))[-12:]
    assert chisquare(seen[best], 1000 * softmax(logits[best] / 0.9)).pvalue > 0.01


def test_a_request_is_the_same_alone_and_in_a_mixed_batch(llm):
    sampled = {"temperature": 1, "seed": 2**64 - 1}
    mixed = [
        {},
        sampled | {"min_p": 0.1, "frequency_penalty": 1},
        sampled | {"regex": "[a-f]{30}", "logprobs": 3},
        {"num_beams": 3, "repetition_penalty": 1.2},
        sampled | {"prompt_logprobs": 1, "presence_penalty": -1},
        sampled | {"n": 2, "top_p": 0.8, "stop": "e"},
    ]

    def ask(options):
        out = llm.generate(PROMPT, max_tokens=40, **options)
        return [reply.token_ids for reply in (out, *out.others)]

    with ThreadPoolExecutor(len(mixed)) as threads:
        assert list(threads.map(ask, mixed)) == list(map(ask, mixed))


def test_logprobs_are_the_models_own(llm, oracle):
    options = {"max_tokens": 9, "temperature": 2, "seed": 0, "logit_bias": {5: 3}, "logprobs": 4}
    out = llm.generate(PROMPT, **options, prompt_logprobs=4)
    ids = PROMPT + out.token_ids
    expected = log_softmax(oracle_logits(oracle, ids), axis=1)
    for entry, token, row in zip(
        out.prompt_logprobs + out.logprobs, ids[1:], expected[:-1], strict=True
    ):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-3))
        assert [other.token_id for other in entry.top] == np.argsort(-row)[:4].tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(-np.sort(-row)[:4], abs=1e-3)
    assert b"".join(entry.bytes for entry in out.logprobs).decode(errors="replace") == out.text
    streamed = [
        entry.token_id for delta in llm.stream(PROMPT, **options) for entry in delta.logprobs
    ]
    assert streamed == out.token_ids


def test_score(llm, oracle):
    greedy = llm.generate(PROMPT, max_tokens=3).token_ids
    pairs = [
        (random_ids(a, seed=a), random_ids(b, seed=b)) for a, b in [(1, 1), (200, 150), (9, 70)] * 4
    ]
    steps = llm._processor.engine.counters.steps
    scores = llm.score([*pairs, (PROMPT, greedy)])
    assert llm._processor.engine.counters.steps - steps < 21  # 25 if they shared no steps
    for (context, more), score in zip(pairs, scores, strict=False):
        rows = log_softmax(oracle_logits(oracle, context + more), axis=1)[len(context) - 1 : -1]
        assert score.token_logprobs == pytest.approx(rows[np.arange(len(more)), more], abs=1e-3)
        assert score.logprob == sum(score.token_logprobs)
    assert [score.is_greedy for score in scores] == [False] * 12 + [True]
    encode = llm.tokenizer.encode
    assert llm.score([("ab", "cd")]) == llm.score([(encode("ab"), encode("cd"))])
    with pytest.raises(jaxinfer.Error, match="at least one token"):
        llm.score([("", "a")])


def test_reasoning_is_divided_from_the_answer(reciter):
    out, deltas = reciter.generate("hi"), list(reciter.stream("hi"))
    assert (out.reasoning, out.text, out.usage.reasoning_tokens) == (THOUGHT, HELLO, 5)
    assert ["".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)] == [
        THOUGHT,
        HELLO,
    ]
    assert reciter.generate("hi", raw_output=True).text == f"<think>\n{THOUGHT}</think>\n\n{HELLO}"
    for off in ({"thinking": False}, {"reasoning_effort": "none"}):
        assert reciter.generate("hi", **off).message == {"role": "assistant", "content": HELLO}


def test_stop_strings_end_the_work_at_once(reciter):
    out = reciter.generate("hi", stop="Q:")
    assert (out.reasoning, out.text, out.stop_string) == (THOUGHT, "Hello <b>world</b> 🦙 ", "Q:")
    assert (out.finish_reason, len(out.token_ids)) == ("stop", 12)
    assert (
        reciter.generate("hi", reasoning_stop=[" it"]).message["reasoning_content"] == "Pondering"
    )


def test_a_continued_message_may_be_in_its_reasoning(reciter):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "<think>"}]
    out = reciter.generate(turns, continue_final_message=True)
    assert (out.reasoning, out.text) == (THOUGHT, HELLO)


def test_a_thinking_budget(reciter):
    out = reciter.generate("hi", thinking_budget=2, choice=[" yes"])
    assert (out.reasoning, out.text) == ("Pondering it.", " yes")
    assert reciter.tokenizer.decode(out.token_ids) == "<think>\nPondering it.\n</think> yes</s>"
    tight = reciter.generate("hi", thinking_budget=5, max_tokens=6)
    assert tight.reasoning == "Pondering"


@pytest.mark.parametrize("thinking", [True, False])
def test_a_constraint_binds_the_answer_and_not_the_thinking(reciter, thinking):
    out = reciter.generate("hi", json_schema=SMALL, thinking=thinking)
    validate(json.loads(out.text), SMALL)
    assert out.reasoning == THOUGHT * thinking


def test_tags_that_are_plain_text(tiny):
    with jaxinfer.load(
        tiny, model={"reasoning_tags": ["t:", ";;"]}, engine={"precision": "exact"}
    ) as llm:
        for seed in range(4):
            out = llm.generate(
                "hi", temperature=1, seed=seed, thinking_budget=30, json_schema=SMALL
            )
            validate(json.loads(out.text), SMALL)
            assert out.reasoning


def test_a_tool_round_trip(reciter):
    messages = [{"role": "user", "content": "calls"}]
    out = reciter.generate(messages, tools=TOOLS)
    assert (out.reasoning, out.text, out.finish_reason) == ("Which tool?", "Looking.", "tool_calls")
    assert [(call.name, json.loads(call.arguments)) for call in out.tool_calls] == CALLS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in out.tool_calls
    ]
    assert reciter.generate([*messages, out.message, *results], tools=TOOLS).text == "It is sunny."
    assert len(reciter.generate(messages, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
    assert "<tool_call>" not in reciter.generate(messages, tools=TOOLS, tool_choice="none").text


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """With a context that holds the instructions for tools, a byte to a token."""
    folder = save_tiny(tmp_path_factory.mktemp("roomy"), "llama", max_position_embeddings=2048)
    with jaxinfer.load(folder, engine={"precision": "exact"}) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "choice", ["required", "weather", {"type": "function", "function": {"name": "clock"}}]
)
def test_a_required_tool_is_called_by_a_model_that_knows_none(roomy, choice):
    tools = [{"name": t["name"], "parameters": t["parameters"]} for t in TOOLS]
    tools = [tool for tool in tools if choice == "required" or tool["name"] in str(choice)][-1:]
    out = roomy.generate(
        "hi", tools=tools, tool_choice=choice, temperature=1, seed=0, logit_bias={257: 20}
    )
    names = {call.name for call in out.tool_calls}
    assert (names, out.text, out.finish_reason) == ({tools[0]["name"]}, "", "tool_calls")
    for call in out.tool_calls:
        validate(json.loads(call.arguments), tools[0]["parameters"])


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"(BUG|TASK)-\d{4}/é"}, "(BUG|TASK)-[0-9]{4}/é"),
        ({"regex": ""}, ""),
        ({"choice": ["a", "ab", "", '"\n']}, 'a|ab||"\n'),
        (
            {"grammar": '# sums\r\nroot ::= n ("+" n){1,2}\r\nn ::= [1-9]\r\n'},
            r"[1-9](\+[1-9]){1,2}",
        ),
        ({"json_schema": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_each_kind_of_constraint(llm, constraint, pattern):
    out = llm.generate("hi", n=12, temperature=1, seed=0, **constraint)
    for reply in (out, *out.others):
        assert re.fullmatch(pattern, reply.text)
        assert reply.finish_reason == "stop"


def test_200_generations_of_a_real_model_validate(smollm):
    with jaxinfer.load(SMOLLM, engine={"max_concurrency": 16, "max_context": 256}) as llm:

        def ask(schema):
            options = {"n": 10, "temperature": 1, "seed": 0, "max_tokens": 64}
            return llm.generate("JSON:", chat=False, json_schema=schema, **options)

        with ThreadPoolExecutor(3) as threads:
            outs = list(threads.map(ask, SCHEMAS))
    whole = 0
    for schema, out in zip(SCHEMAS, outs, strict=True):
        for reply in (out, *out.others):
            if reply.finish_reason == "length":
                assert len(reply.token_ids) == 64
            else:
                validate(
                    json.loads(reply.text),
                    schema,
                    format_checker=Draft202012Validator.FORMAT_CHECKER,
                )
                whole += 1
    print(f"{whole} of 200 were whole")
    assert len(SCHEMAS) == 20
    assert whole > 150


DEEP = json.loads('{"a":' * 70 + "1" + "}" * 70)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 2}, "min_p = 2"),
        ({"temperature": float("nan")}, "temperature = nan"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"logit_bias": {"261": 1}}, "logit_bias: 261 is not a token id"),
        ({"logit_bias": {1: 101}}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"n": 129}, "n = 129"),
        ({"stop": [""]}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"num_beams": 2, "n": 3}, "cannot exceed num_beams"),
        ({"num_beams": 2, "temperature": 1}, "temperature cannot be combined with num_beams"),
        ({"thinking": True}, "thinking: this model does not reason"),
        ({"thinking": False, "thinking_budget": 3}, "thinking_budget conflicts with thinking"),
        ({"regex": "("}, "regex: "),
        ({"regex": "(?=a)b"}, "regex: "),
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot be combined"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"choice": []}, "choice"),
        ({"regex": "a,b", "stop": ","}, "stop cannot be combined with regex"),
        ({"num_beams": 2, "top_p": 0.5}, "top_p"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": "a" * 2**21}, "grammar is larger"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        (
            {"json_schema": {"type": "array", "contains": {"type": "null"}}},
            "json_schema: .*contains",
        ),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema: "),
        ({"json_schema": {"$ref": "https://example.invalid/a.json"}}, "json_schema: "),
        ({"json_schema": DEEP}, "json_schema is nested more than 64"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\] needs a name"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice"),
        ({"tools": TOOLS, "chat": False}, "tools needs a conversation"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_option_is_refused_before_any_work(reciter, llm, options, message):
    model = reciter if "tools" in options else llm
    steps = model._processor.engine.counters.steps
    with pytest.raises(jaxinfer.Error, match=message):
        model.generate_batch(["hi"], **options)
    assert model._processor.engine.counters.steps == steps


def test_an_interrupt_leaves_the_model_usable(reciter):
    engine, main = reciter._processor.engine, threading.main_thread().ident
    before = engine.counters.generated_tokens

    def interrupt():
        while engine.counters.generated_tokens < before + 100:
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        reciter.generate("forever", n=8, temperature=0)
    wait_until_idle(reciter)
    assert engine.counters.generated_tokens - before < 8 * 8000
    assert reciter.generate("hi").text == HELLO


@pytest.mark.parametrize(
    ("name", "shown"),
    [("tour", "The capital of France is Paris."), ("training", ": the purple penguin of Paris.")],
)
def test_the_example_notebooks(smollm, name, shown):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert shown in json.dumps(outputs)


def test_a_special_token_can_be_a_stop_string_or_a_part_of_one(reciter):
    (cue,) = reciter.tokenizer.encode("<|result|>")
    asked = {"logit_bias": {cue: 100}, "repetition_penalty": 100, "max_tokens": 3}
    for stop, text in [("<|result|>", ""), ("<|result|>It", ""), ("<|result|>No", "It is sunny.")]:
        out = reciter.generate("hi", thinking=False, stop=stop, **asked)
        assert (out.text, out.stop_string) == (text, None if text else stop)


def test_prompt_logprobs_may_be_just_asked_for(llm):
    on, off = (llm.generate([1, 2, 3], max_tokens=0, prompt_logprobs=b) for b in (True, False))
    assert [(entry.token_id, entry.top) for entry in on.prompt_logprobs] == [(2, []), (3, [])]
    assert off.prompt_logprobs is None


def test_a_mapping_is_no_list_of_prompts(llm):
    with pytest.raises(jaxinfer.Error, match="list of prompts, not dict"):
        llm.generate_batch({"a": "a question"})


def test_a_choice_keeps_its_first_space_under_sentencepiece(tiny_copy):
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁▁", *"aps", *(f"<0x{n:02X}>" for n in range(128))]
    model = models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "▁")], byte_fallback=True)
    inner = Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.add_tokens(["▁▁"])
    inner.save(str(tiny_copy / "tokenizer.json"))
    with jaxinfer.load(tiny_copy, engine={"precision": "exact"}) as llm:
        for text in ["    pass", "pass"]:
            assert llm.generate("a", choice=[text]).text == text
