"""Scores function calling beside the tool prompt of the model's own card, in a Markdown table."""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import Any, NamedTuple

from benchmarks.serving.server import serving
from benchmarks.tools.conversations import OFFICIAL, Card, Conversation
from benchmarks.tools.tasks import HALVES, KINDS, Call, Task

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_MOST_TURNS = 4
_RAW_CALL = re.compile(r'</?tool_(call|response)|"arguments"|"name":')


class Outcome(NamedTuple):
    task: Task
    calls: list[Call]
    texts: list[str]
    answer: str  # empty if the loop ended with none

    @property
    def passes(self) -> bool:
        """By its calls, however often it makes each. After a given result, by its answer."""
        if self.task.kind == KINDS[-1]:
            return self.is_right and not self.calls
        return {*map(_spelt, self.calls)} == {*map(_spelt, self.task.calls)}

    @property
    def is_right(self) -> bool:
        return all(fact.lower() in self.answer.lower() for fact in self.task.facts)


def _spelt(call: Call) -> str:
    return json.dumps(call, sort_keys=True)


def run(conversation: Conversation, task: Task) -> Outcome:
    def answer(text: str, calls: list[Call]) -> None:
        conversation.add(text, calls, [json.dumps(task.result(call)) for call in calls])

    if task.kind == KINDS[-1]:
        answer("", task.calls)
    made, texts = list[Any](), list[Any]()
    for _ in range(_MOST_TURNS):
        text, calls = conversation.reply()
        made, texts = made + calls, [*texts, text]
        if not calls:
            return Outcome(task, made, texts, "" if _RAW_CALL.search(text) else text)
        answer(text, calls)
    return Outcome(task, made, texts, "")


def row(name: str, outcomes: list[Outcome]) -> str:
    counts = [sum(its.passes for its in outcomes if its.task.kind == kind) for kind in KINDS]
    counts += [sum(counts), sum(bool(its.answer) for its in outcomes)]
    counts.append(sum(its.is_right for its in outcomes))
    counts.append(sum(any(map(_RAW_CALL.search, its.texts)) for its in outcomes))
    return f"| {name} | {' | '.join(map(str, counts))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument("--set", action="append", default=[], help="a setting for the server")
    given = parser.parse_args()
    tasks = HALVES[given.half]
    titles = [*KINDS, "Total", "Ends with an answer", "Right answer", "Raw call in the text"]
    print(
        f"| Of {len(tasks)} tasks | {' | '.join(titles)} |",
        "|---" * (len(titles) + 1) + "|",
        sep="\n",
    )
    with serving(MODEL, *given.set) as server, ThreadPoolExecutor(8) as threads:
        prompts: dict[str, Any] = {"jaxinfer": OFFICIAL, "The card's prompt": [Card]}
        for name, kinds in prompts.items():
            begun = [kind(server.url, MODEL, task) for kind, task in zip(cycle(kinds), tasks)]
            outcomes = list(threads.map(run, begun, tasks))
            print(row(name, outcomes), flush=True)
            for its in outcomes:
                if not (its.passes and its.is_right):
                    print(f"{name}: {its.task.question}", its.calls, its.texts, file=sys.stderr)


if __name__ == "__main__":
    main()
