"""What is compared, and the text that it runs on."""

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Timed = Callable[[], float]  # gives the seconds that count

SCALES = 1, 10  # of each input

_NOUNS = """time river stone market letter winter garden number window silver paper engine
island forest doctor bridge candle animal mountain teacher picture morning village bottle"""
_WORDS = _NOUNS.split()
_RANDOM = random.Random(0)


class Comparison(NamedTuple):
    feature: str
    size: str
    baseline: str
    ours: Timed
    theirs: Timed


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> Timed:
    def seconds() -> float:
        began = time.perf_counter()
        work(*arguments, **options)
        return time.perf_counter() - began

    return seconds


def fresh_text(tokens: int) -> str:
    """Never the same twice, so that the prefix cache knows none of it."""
    return " ".join(_RANDOM.choices(_WORDS, k=tokens))


def flags(count: int) -> dict[str, Any]:
    """A schema of so many booleans."""
    verbs = ["is", "has", "mentions", "needs", "shows", "asks_about"]
    keys = [f"{verbs[n % 6]}_{_WORDS[n % 24]}_{_WORDS[n // 6]}" for n in range(count)]
    properties = {key: {"type": "boolean"} for key in keys}
    return {
        "type": "object",
        "properties": properties,
        "required": keys,
        "additionalProperties": False,
    }
