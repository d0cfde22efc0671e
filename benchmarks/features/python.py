"""The features of text models, in Python."""

import tempfile
from collections.abc import Iterator
from itertools import product
from typing import Any

import jaxinfer
from benchmarks.cpu import models
from benchmarks.features.comparison import SCALES, Comparison, flags, fresh_text, timed

NO_DRAFTS = {"backend": "none"}
STORY = "Write a long story about a lighthouse keeper."
_PROSE = [STORY, "Explain why the seasons change.", "Describe a market in the early morning."]
_TOOL = {"name": "look_up", "description": "Finds a word.", "parameters": flags(2)}
_CHOICES = [" yes it is", " no it is not", " perhaps", " nobody knows"]
_OPTIONS: dict[str, dict[str, Any]] = {
    "Top-p sampling": {"temperature": 0.8, "top_p": 0.9},
    "Penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "no_repeat_ngram_size": 3},
    "Logprobs": {"logprobs": 5},
    "Stop strings": {"stop": ["zzz", "qqq"]},
    "A regex": {"regex": "[A-Za-z ,.]{2000}"},
    "A JSON string": {"json_schema": {"type": "string", "minLength": 2000}},
}


def load(**settings: Any) -> jaxinfer.LLM:
    return jaxinfer.load(models.smollm_gguf("Q8_0"), **{"speculative": NO_DRAFTS} | settings)


def reply(llm: jaxinfer.LLM, tokens: int, **options: Any) -> None:
    llm.generate(STORY, max_tokens=tokens, min_tokens=tokens * ("num_beams" in options), **options)


def read(llm: jaxinfer.LLM, tokens: int, **options: Any) -> None:
    llm.generate(fresh_text(tokens), max_tokens=1, **options)


def decoding() -> Iterator[Comparison]:
    with load() as llm:
        for tokens in (12 * scale for scale in SCALES):
            plain, size = timed(reply, llm, tokens), f"{tokens} tokens"
            for name, options in _OPTIONS.items():
                ours = timed(reply, llm, tokens, seed=0, **options)
                yield Comparison(name, size, "greedy", ours, plain)
            stream = timed(lambda n: list(llm.stream(STORY, max_tokens=n)), tokens)
            yield Comparison("Streaming", size, "greedy", stream, plain)
            four = timed(llm.generate_batch, [STORY] * 4, max_tokens=tokens)
            beams = timed(reply, llm, tokens, num_beams=4)
            yield Comparison("Four beams", size, "a batch of four", beams, four)


def prompts() -> Iterator[Comparison]:
    def score(tokens: int, choices: int) -> None:
        context = fresh_text(tokens)
        llm.score([(context, choice) for choice in _CHOICES[:choices]])

    def converse(tokens: int) -> None:
        turns = zip(["user", "assistant"] * tokens, range(tokens // 20 | 1), strict=False)
        llm.generate([{"role": r, "content": fresh_text(15)} for r, _ in turns], max_tokens=1)

    with load() as llm:
        for tokens in (100 * scale for scale in SCALES):
            plain, size = timed(read, llm, tokens), f"{tokens} tokens"
            scored = timed(read, llm, tokens, prompt_logprobs=1)
            yield Comparison("`prompt_logprobs`", size, "prefill", scored, plain)
            yield Comparison("`n = 8`", size, "`n = 1`", timed(read, llm, tokens, n=8), plain)
            eight = timed(read, llm, tokens, n=8, prompt_logprobs=1)
            yield Comparison("`n = 8` with `prompt_logprobs`", size, "`n = 1`", eight, scored)
            one, four = (timed(score, tokens, choices) for choices in (1, 4))
            yield Comparison("`score` of four choices", size, "one choice", four, one)
            logits = timed(lambda n: llm.logits(llm.tokenizer.encode(fresh_text(n))), tokens)
            yield Comparison("`logits`", size, "prefill", logits, plain)
            yield Comparison("Many turns", size, "one turn", timed(converse, tokens), plain)
            tools = timed(read, llm, tokens, tools=[{"type": "function", "function": _TOOL}])
            yield Comparison("Tools", size, "none", tools, plain)


def drafts() -> Iterator[Comparison]:
    def prose(llm: jaxinfer.LLM, size: int) -> None:
        for prompt in _PROSE:
            llm.generate(prompt, max_tokens=size, temperature=0.7, seed=1)

    def batch(llm: jaxinfer.LLM, size: int) -> None:
        llm.generate(STORY, n=8, max_tokens=size, temperature=0.7, seed=1, ignore_eos=True)

    def fill(llm: jaxinfer.LLM, size: int) -> None:
        llm.generate("Label this: The river is cold.", json_schema=flags(size), max_tokens=2000)

    works = [
        ("on prose", prose, 12, "tokens"),
        ("in a full batch", batch, 12, "tokens"),
        ("that a schema forces", fill, 6, "booleans"),
    ]
    with load(speculative={}) as llm, load() as plain:
        for (name, work, size, unit), scale in product(works, SCALES):
            pair = (timed(work, its, size * scale) for its in (llm, plain))
            yield Comparison(f"Drafts {name}", f"{size * scale} {unit}", "no drafts", *pair)
    folder = models.smollm()
    with jaxinfer.load(folder) as llm, jaxinfer.load(folder, speculative=NO_DRAFTS) as plain:
        pair = (timed(fill, its, 6) for its in (llm, plain))
        yield Comparison("The same in bfloat16", "6 booleans", "no drafts", *pair)


def _both_phases(
    name: str, baseline: str, llm: jaxinfer.LLM, plain: jaxinfer.LLM, **options: Any
) -> Iterator[Comparison]:
    for (phase, work, size), scale in product(
        [("prefill", read, 100), ("decode", reply, 8)], SCALES
    ):
        ours = timed(work, llm, size * scale, ignore_eos=True, **options)
        theirs = timed(work, plain, size * scale, ignore_eos=True)
        yield Comparison(f"{name}, {phase}", f"{size * scale} tokens", baseline, ours, theirs)


def formats() -> Iterator[Comparison]:
    from tests.support.adapters import save_adapter

    folder = models.smollm()
    with jaxinfer.load(folder, speculative=NO_DRAFTS) as plain:
        with jaxinfer.load(folder, model={"quantize": "fp8"}, speculative=NO_DRAFTS) as llm:
            yield from _both_phases("FP8 weights", "bfloat16", llm, plain)
        with jaxinfer.load(folder, engine={"kv_dtype": "int8"}, speculative=NO_DRAFTS) as llm:
            yield from _both_phases("An int8 KV cache", "bfloat16", llm, plain)
        with tempfile.TemporaryDirectory() as adapter:
            save_adapter(folder, adapter, r=64)
            with jaxinfer.load(folder, adapters={"a": adapter}, speculative=NO_DRAFTS) as llm:
                yield from _both_phases("A LoRA of rank 64", "none", llm, plain, adapter="a")
