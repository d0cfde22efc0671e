from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest

from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.spec_decode.programs import SpeculativePrograms
from jaxinfer.spec_decode.proposers import Acceptance, NgramProposer
from jaxinfer.spec_decode.runner import SpeculativeRunner


class Round(NamedTuple):
    tokens: list[int]
    drafts: list[int]
    logits: np.ndarray


class Coach:
    """Makes none, some and all of the drafts right in turn, by the texts that it is taught.

    It keeps what a drafter itself had proposed in `rounds`.
    """

    def __init__(self):
        self.texts, self.rounds, self.steps = [], [], []
        self._right = cycle([0, 2, 15, 1, 15, 15, 0])

    def drafts(self, tokens, count):
        known = (text[len(tokens) :] for text in self.texts if text[: len(tokens)] == tokens)
        drafts, right = (next(known, []) + [7] * count)[:count], next(self._right)
        return [token ^ (n == right) for n, token in enumerate(drafts)]


@pytest.fixture
def coach(monkeypatch):
    coach, logits = Coach(), {}
    schedule, program, draft = (
        Scheduler.schedule,
        SpeculativePrograms.draft,
        SpeculativeRunner._draft,
    )

    def noting_steps(self, *given):
        coach.steps.append(schedule(self, *given))
        return coach.steps[-1]

    def noting_logits(self, bucket):
        def run(*given):
            results = program(self, bucket)(*given)
            logits.update(zip(given[-1].tolist(), np.asarray(results[-1]), strict=True))
            return results

        return run

    def correcting(self, chunks, sampled):
        sampled = draft(self, chunks, sampled)
        for sequence, chunk in coach.steps[-1]:
            if chunk.drafts and chunk.tokens[-1] < 0:
                places, tokens = [-1 - token for token in chunk.tokens[1:]], list(sequence.tokens)
                sampled = np.array(sampled)
                own = sampled[places].tolist(), np.array([logits[place] for place in places])
                coach.rounds.append(Round(tokens, *own))
                sampled[places] = coach.drafts(tokens, len(places))
        return sampled

    monkeypatch.setattr(Scheduler, "schedule", noting_steps)
    monkeypatch.setattr(SpeculativePrograms, "draft", noting_logits)
    monkeypatch.setattr(SpeculativeRunner, "_draft", correcting)
    monkeypatch.setattr(
        NgramProposer, "drafts", lambda _, s, count, __: coach.drafts(s.tokens, count)
    )
    monkeypatch.setattr(NgramProposer, "is_promising", lambda *_: True)
    monkeypatch.setattr(Acceptance, "count", lambda _, most, __: most)
    return coach
