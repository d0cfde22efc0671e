"""The edits that a sequence's own history makes to its logits."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from jaxinfer.sampling.metadata import BANNED, EDIT
from jaxinfer.sampling.params import SamplingParams


class Penalties:
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], ends: Collection[int]
    ) -> None:
        self._params, self._ends = params, ends
        self._slots: dict[int, int] = {}  # of each token in `_edits`
        self._edits = np.zeros(64, EDIT)  # which replace the shared biases of their tokens
        self._shared = params.logit_bias.edits
        self._replied: set[int] = set()
        self._length = 0  # of the reply
        self._recent: tuple[int, ...] = ()  # the start of the n-gram that the next token would end
        self._prompt_endings = defaultdict[tuple[int, ...], set[int]](set)  # of each start seen
        self._endings: dict[tuple[int, ...], frozenset[int]] = {}  # those that the reply has added
        self._window, self._counts = deque[int](), Counter[int]()  # under `repeat_last_n`
        for token, penalty in params.token_penalties.items():
            self._edit_of(token)["penalty"] = penalty
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}  # by the tokens before
        for (*before, token), bias in params.sequence_bias.items():
            self._biases.setdefault(tuple(before), {})[token] = bias
        self._reach = max(map(len, self._biases), default=0)
        self._tail = tuple(prompt[-self._reach :]) if self._reach else ()
        if params.repetition_penalty != 1 or params.no_repeat_ngram_size or params.repeat_last_n:
            for token in prompt:
                if (start := self._see(token)) is not None:
                    self._prompt_endings[start].add(token)

    def accept(self, token: int) -> None:
        if (start := self._see(token)) is not None:
            self._endings[start] = self._endings.get(start, frozenset()) | {token}
        self._length += 1
        if self._reach:
            self._tail = (*self._tail, token)[-self._reach :]
        presence, frequency = self._params.presence_penalty, self._params.frequency_penalty
        if (presence or frequency) and self._params.repeat_last_n is None:
            self._edit_of(token)["shift"] -= frequency + presence * (token not in self._replied)
            self._replied.add(token)

    def edits(self) -> NDArray[np.void] | None:
        banned = [*self._prompt_endings.get(self._recent, ()), *self._endings.get(self._recent, ())]
        if self._length < self._params.min_tokens:
            banned += self._ends
        slots = [self._slot(token) for token in banned]
        biases = [(self._slot(token), bias) for token, bias in self._passing_biases()]
        shared = self._shared
        if not self._slots:
            return shared if len(shared) else None
        edits = self._edits[: len(self._slots)].copy()
        for slot, bias in biases:
            edits["bias"][slot] += bias
        edits["shift"][slots] = BANNED
        if len(shared):
            is_replaced = np.isin(shared["token"], edits["token"])
            return np.concatenate([shared.compress(~is_replaced), edits])
        return edits

    def fork(self) -> "Penalties":
        twin = copy(self)
        twin._slots, twin._edits = self._slots.copy(), self._edits.copy()
        twin._replied, twin._endings = self._replied.copy(), self._endings.copy()
        twin._window, twin._counts = self._window.copy(), self._counts.copy()
        return twin

    def _passing_biases(self) -> Iterator[tuple[int, float]]:
        """Those that only the next token gets."""
        if not self._length:
            yield from self._params.first_bias.items()
        for start in range(len(self._tail) + 1) if self._biases else ():
            yield from self._biases.get(self._tail[start:], {}).items()

    def _see(self, token: int) -> tuple[int, ...] | None:
        """Gives the start of the n-gram that it ends, if there is one."""
        if (last_n := self._params.repeat_last_n) is not None:
            self._window.append(token)
            self._count(token, 1)
            if len(self._window) == last_n + 1:
                self._count(self._window.popleft(), -1)
        elif (penalty := self._params.repetition_penalty) != 1:
            self._edit_of(token)["penalty"] = penalty * self._params.token_penalties.get(token, 1)
        if not (size := self._params.no_repeat_ngram_size):
            return None
        is_whole = len(start := self._recent) == size - 1
        self._recent = (*start, token)[is_whole:]
        return start if is_whole else None

    def _count(self, token: int, change: int) -> None:
        """As llama.cpp does, whose penalties make no difference between prompt and reply."""
        self._counts[token] += change
        params, count, edit = self._params, self._counts[token], self._edit_of(token)
        own = params.token_penalties.get(token, 1)
        edit["penalty"] = own * params.repetition_penalty if count else own
        edit["shift"] = -count * params.frequency_penalty - bool(count) * params.presence_penalty

    def _edit_of(self, token: int) -> np.void:
        slot = self._slot(token)  # which may replace the array
        return self._edits[slot]

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            slot = self._slots[token] = len(self._slots)
            if slot == len(self._edits):
                self._edits = np.resize(self._edits, 2 * slot)
            self._edits[slot] = token, self._params.logit_bias.get(token, 0), 1, 0
        return self._slots[token]
