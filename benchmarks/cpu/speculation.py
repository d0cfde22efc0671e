"""What `ngram` gains on a rewrite and costs on prose, and what verifying four tokens costs."""

import argparse
import statistics
from pathlib import Path

import jaxinfer
from benchmarks.cpu import models
from benchmarks.rounds import time_rounds
from jaxinfer.cli.arguments import read_settings

PROSE = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the seasons change.",
    "Describe a market in the early morning.",
]
ROUNDS, TOKENS = 15, 160


def compare(name: str, llms: list[jaxinfer.LLM], prompt: str, temperature: float) -> None:
    def ask(llm: jaxinfer.LLM) -> jaxinfer.Completion:
        return llm.generate(prompt, max_tokens=TOKENS, temperature=temperature, seed=1)

    def rate(out: jaxinfer.Completion) -> float:
        return (len(out.token_ids) - 1) / out.timings.decode

    plain, drafting = map(ask, llms)  # these compile
    rates = [[rate(ask(llm)) for llm in llms] for _ in range(ROUNDS)]
    ids, timings = drafting.token_ids, drafting.timings
    fours = [tuple(ids[at : at + 4]) for at in range(len(ids) - 3)]
    print(
        f"| {name} | {len(ids)} | {1 - len(set(fours)) / len(fours):.0%} "
        f"| {'yes' if ids == plain.token_ids else 'no'} "
        f"| {timings.accepted_tokens} of {timings.drafted_tokens} | "
        + " | ".join(f"{statistics.median(column):.0f}" for column in zip(*rates, strict=True))
        + f" | {statistics.median(b / a for a, b in rates):.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rewrite", type=Path, help="a prompt that asks for a text to be rewritten")
    rewrite = parser.parse_args().rewrite.read_text()
    print("| Work | Tokens | Repeated | Same | Accepted | Plain | ngram | Ratio |")
    print("|---" * 8 + "|")
    for kind in ("Q8_0", "F16"):
        path = models.smollm_gguf(kind)
        with (
            jaxinfer.load(path, speculative={"backend": "none"}) as a,
            jaxinfer.load(path, speculative={"backend": "ngram"}) as b,
        ):
            compare(f"{kind}, rewrite", [a, b], rewrite, 0)
            for number, prompt in enumerate(PROSE, 1):
                compare(f"{kind}, prose {number}", [a, b], prompt, 0.7 * (number > 1))

    flags = ["speculative.backend=ngram", "speculative.draft_tokens=3"]
    figures = time_rounds(read_settings(str(models.run_card_gguf()), flags), repeat=100)
    line = (
        "\n1.5B Q4_K_M: a step {step_ms:.1f} ms, four tokens {round_ms:.1f} ms, {ratio:.2f} times"
    )
    print(line.format(**figures))


if __name__ == "__main__":
    main()
