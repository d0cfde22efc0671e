"""How much sooner the second turn of a long conversation begins than it would with a cold cache."""

import statistics
from pathlib import Path

import jaxinfer
from benchmarks.cpu import models

TOKENS, ROUNDS = 4000, 3
# Not what the model said, so it is computed again, as it is when a template drops the reasoning.
LATER = [
    {"role": "assistant", "content": "The report numbers its lines, and says nothing else. " * 3},
    {"role": "user", "content": "And in one sentence?"},
]


def first_token(llm: jaxinfer.LLM, messages: list[dict[str, str]], salt: str) -> tuple[float, int]:
    """Seconds, and the tokens that had to be computed."""
    reply = llm.generate(messages, max_tokens=1, cache_salt=salt)
    return (
        reply.timings.queue + reply.timings.prefill,
        reply.usage.prompt_tokens - reply.usage.cached_tokens,
    )


def measure(name: str, path: Path) -> None:
    with jaxinfer.load(path, engine={"max_context": 2 * TOKENS}) as llm:
        text = " ".join(f"line {i} of the report" for i in range(TOKENS))
        report = llm.tokenizer.decode(llm.tokenizer.encode(text)[:TOKENS])
        first = [{"role": "user", "content": report}]
        rounds = []
        for salt in map(str, range(1 + ROUNDS)):  # the first compiles
            llm.generate(first, max_tokens=32, ignore_eos=True, cache_salt=salt)
            warm, new = first_token(llm, second := first + LATER, salt)
            rounds.append((first_token(llm, second, f"cold {salt}")[0], warm))
    cold, warm = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"| {name} | {new} | {cold:.2f} | {warm:.3f} | {cold / warm:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Model | New tokens | Cold, s | Second turn, s | Ratio |\n" + "|---" * 5 + "|")
    measure("SmolLM2 Q4_K_M", models.smollm_gguf("Q4_K_M"))
    measure("Qwen3.5-0.8B Q4_K_M", models.shaped_gguf("qwen3.5-0.8b"))
