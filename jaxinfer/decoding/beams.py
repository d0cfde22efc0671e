"""Beam search, scored as onnxruntime-genai scores it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxinfer.decoding.params import BeamParams
from jaxinfer.decoding.picks import BANNED


class Beam(NamedTuple):
    tokens: tuple[int, ...]  # of the reply
    logprob: float
    parent: int = 0  # among the beams of the step before


class BeamSearch:
    def __init__(
        self, params: BeamParams, prompt_tokens: int, max_tokens: int, ends: Collection[int]
    ) -> None:
        self._params, self._ends = params, ends
        self._prompt_tokens, self._max_tokens = prompt_tokens, max_tokens
        self.beams = [Beam((), 0.0)]  # empty once the search is over
        self._finished: list[tuple[float, Beam]] = []  # the best first

    def advance(self, likeliest: Sequence[Sequence[tuple[int, float]]]) -> None:
        """Takes each beam's best next tokens, with their log-probabilities."""
        width, length = self._params.width, len(self.beams[0].tokens)
        candidates = [
            (beam.logprob + logprob, parent, token)
            for parent, (beam, tokens) in enumerate(zip(self.beams, likeliest, strict=True))
            for token, logprob in tokens
            if logprob > BANNED / 2
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        parents, self.beams = self.beams, []
        for rank, (logprob, parent, token) in enumerate(candidates):
            beam = Beam((*parents[parent].tokens, token), logprob, parent)
            if token not in self._ends:
                self.beams.append(beam)
            elif rank < width:
                self._finish(beam, length)
            if len(self.beams) == width:
                break

        if len(self._finished) == width and (
            self._params.early_stopping
            or self._score(candidates[0][0], length) <= self._finished[-1][0]
        ):
            self.beams = []
        elif length + 1 == self._max_tokens:
            for beam in self.beams:
                self._finish(beam, length + 1)
            self.beams = []

    def best(self) -> list[Beam]:
        return [beam for _, beam in self._finished]

    def _finish(self, beam: Beam, length: int) -> None:
        self._finished.append((self._score(beam.logprob, length), beam))
        self._finished.sort(key=lambda entry: -entry[0])
        del self._finished[self._params.width :]

    def _score(self, logprob: float, length: int) -> float:
        """The length counts the prompt, and not the token that ends the reply."""
        return logprob / (self._prompt_tokens + length) ** self._params.length_penalty
