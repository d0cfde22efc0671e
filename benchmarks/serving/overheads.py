"""What a JSON constraint costs a decoder, and what HTTP costs eight clients. Each takes turns."""

import argparse
import statistics
import time
from collections.abc import Callable

import jaxinfer
from benchmarks.serving.server import serving
from jaxinfer.bench.traffic import Traffic, send_traffic

_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "job": {"type": "string"},
    },
    "required": ["name", "age", "job"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 50}


def compare(title: str, ours: Callable[[], float], base: Callable[[], float], rounds: int) -> None:
    pairs = [(ours(), base()) for _ in range(rounds + 1)][1:]
    a, b = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([x / y for x, y in pairs])
    print(
        f"{title}: {a:.1f} against {b:.1f} tokens/s, {middle:.3f} (quartiles {low:.2f}, {high:.2f})"
    )


def constraint(llm: jaxinfer.LLM, rounds: int, tokens: int) -> None:
    def rate(**options: object) -> float:
        out = llm.generate(
            "List fifty people as JSON.", max_tokens=tokens, temperature=0, **options
        )
        return (len(out.token_ids) - 1) / out.timings.decode

    compare(
        "A JSON schema, against none",
        lambda: rate(json_schema=_SCHEMA),
        lambda: rate(ignore_eos=True),
        rounds,
    )


def eight_clients(llm: jaxinfer.LLM, model: str, rounds: int) -> None:
    def offline() -> float:
        began = time.perf_counter()
        llm.generate_batch([" ".join(["time"] * 16)] * 8, max_tokens=128, ignore_eos=True)
        return 8 * 128 / (time.perf_counter() - began)

    with serving(model, "server.model_id=m", "speculative.backend=none") as server:
        traffic = Traffic(
            server.url, "m", requests=8, rate=0, prompt_tokens=16, tokens=128, ignore_eos=True
        )
        compare(
            "Eight streaming clients, against a batch",
            lambda: send_traffic(traffic, None).output_tokens_per_s,
            offline,
            rounds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["constraint", "clients"])
    parser.add_argument("--rounds", type=int, default=11)
    given = parser.parse_args()
    with jaxinfer.load(given.model, speculative={"backend": "none"}) as llm:
        if given.only != "clients":
            constraint(llm, given.rounds, tokens=48)
        if given.only != "constraint":
            eight_clients(llm, given.model, given.rounds)


if __name__ == "__main__":
    main()
