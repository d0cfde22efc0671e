"""Beam search, scored as transformers scores it or as onnxruntime-genai does."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxinfer.sampling.metadata import BANNED, TopLogprobs
from jaxinfer.sampling.params import BeamParams


class Beam(NamedTuple):
    tokens: tuple[int, ...]  # of the reply
    logprob: float
    parent: int = 0  # among the beams of the step before


class BeamSearch:
    """A subclass says how sequences are scored, and when the search is over."""

    edits_logprobs = False  # whether penalties apply after the softmax

    def __init__(
        self, params: BeamParams, prompt_tokens: int, max_tokens: int, ends: Collection[int]
    ) -> None:
        self._params, self._ends = params, ends
        self._prompt_tokens, self._max_tokens = prompt_tokens, max_tokens
        self.beams = [Beam((), 0.0)]  # empty once the search is over
        self._finished: list[tuple[float, Beam]] = []  # the best first

    def advance(self, rankings: Sequence[TopLogprobs]) -> None:
        """Takes each beam's best next tokens."""
        width, length = self._params.width, len(self.beams[0].tokens) + 1
        candidates = [
            (beam.logprob + logprob, parent, token)
            for parent, (beam, ranking) in enumerate(zip(self.beams, rankings, strict=True))
            for token, logprob in self._likeliest(ranking)
            if logprob > BANNED / 2
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        parents, self.beams = self.beams, []
        for rank, (logprob, parent, token) in enumerate(candidates):
            beam = Beam((*parents[parent].tokens, token), logprob, parent)
            if token not in self._ends:
                self.beams.append(beam)
            elif rank < width:
                self._finish(beam, length - 1)
            if len(self.beams) == width:
                break

        is_full = len(self._finished) == width
        if self.beams and is_full and self._is_settled(candidates[0][0], length):
            self.beams = []
        elif length == self._max_tokens:
            for beam in self.beams:
                self._finish(beam, length)
            self.beams = []

    def best(self) -> list[Beam]:
        return [beam for _, beam in self._finished]

    def _finish(self, beam: Beam, length: int) -> None:
        """`length` leaves out an end token."""
        self._finished.append((self._score(beam, length), beam))
        self._finished.sort(key=lambda entry: -entry[0])
        del self._finished[self._params.width :]

    def _per_token(self, logprob: float, tokens: int) -> float:
        return logprob / tokens**self._params.length_penalty

    def _likeliest(self, ranking: TopLogprobs) -> list[tuple[int, float]]:
        return ranking.likeliest

    def _score(self, beam: Beam, length: int) -> float:
        raise NotImplementedError

    def _is_settled(self, best_logprob: float, length: int) -> bool:
        """Whether the open beams are given up, once enough have finished."""
        raise NotImplementedError


class GenAISearch(BeamSearch):
    """A length counts the prompt, and not the end token."""

    def _score(self, beam: Beam, length: int) -> float:
        return self._per_token(beam.logprob, self._prompt_tokens + length)

    def _is_settled(self, best_logprob: float, length: int) -> bool:
        if (early := self._params.early_stopping) == "never":
            return False
        hope = self._per_token(best_logprob, self._prompt_tokens + length - 1)
        return early or hope <= self._finished[-1][0]


class TransformersSearch(BeamSearch):
    """A length counts all that transformers would generate, with the tokens that it forces."""

    edits_logprobs = True

    def _likeliest(self, ranking: TopLogprobs) -> list[tuple[int, float]]:
        if self._params.renormalizes:
            return ranking.likeliest
        return [(token, logprob + ranking.log_total) for token, logprob in ranking.likeliest]

    def _score(self, beam: Beam, length: int) -> float:
        has_end = beam.tokens[-1] in self._ends or self._params.forces_end
        return self._per_token(beam.logprob, self._params.forced_tokens + length + has_end)

    def _is_settled(self, best_logprob: float, length: int) -> bool:
        params = self._params
        if length == self._max_tokens and not params.forces_end:
            return False  # the open beams have ended in this very step
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = self._max_tokens + params.forces_end
        hope = self._per_token(self.beams[0].logprob, params.forced_tokens + length)
        return params.early_stopping is True or hope <= self._finished[-1][0]


SEARCHES = {"onnxruntime-genai": GenAISearch, "transformers": TransformersSearch}
