"""A request's grammar, compiled in a sandbox of its own, and the masks that it gives there."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np

from jaxinfer.config.nesting import check_nesting
from jaxinfer.sampling.metadata import Mask
from jaxinfer.text.constraints import Constraint, check_size
from jaxinfer.text.matching import START, Change, Matchers
from jaxinfer.text.sandbox import Overrun, Sandbox, Sandboxes, wait_for
from jaxinfer.text.tokenizer import Tokenizer

# In seconds of processor time. The engine waits for masks, so they may be slow only now and then.
COMPILING_SECONDS, _QUICK_SECONDS = 10.0, 0.25
SLOWEST_MASK, MEAN_MASK = 1.0, 0.05
_MEMORY = 2**31


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Sequence[int]) -> None:
        """The trie of all tokens takes up to a second to build, so that waits for the first use."""
        host = f"{Matchers.__module__}:{Matchers.__name__}"
        self._sandboxes = Sandboxes(host, tokenizer, vocabulary, list(ends), memory=_MEMORY)
        self._quick, self._slow = threading.Semaphore(4), threading.Semaphore(1)
        self.close = self._sandboxes.close

    def compile(self, constraint: Constraint) -> "Matcher":
        """One that is not done quickly starts over in a queue, where it holds up only its like."""
        if answer := constraint.answer:
            if isinstance(answer.given, str):
                check_size(answer.given, answer.field)
            check_nesting(answer.given, answer.field)
        with suppress(Overrun), _turn(self._quick):
            return self._compile(constraint, _QUICK_SECONDS)
        with _turn(self._slow):
            return self._compile(constraint, COMPILING_SECONDS)

    def _compile(self, constraint: Constraint, seconds: float) -> "Matcher":
        sandbox, field = self._sandboxes.take(), constraint.field
        first = sandbox.call(field, seconds, "compile", constraint)
        return Matcher(_Grammar(sandbox, field, first))


@contextmanager
def _turn(turns: threading.Semaphore) -> Iterator[None]:
    wait_for(lambda seconds: turns.acquire(timeout=seconds))
    try:
        yield
    finally:
        turns.release()


class _Grammar:
    """What all of a request's replies share. Changes travel with the next question."""

    def __init__(self, sandbox: Sandbox, field: str, first: bytes) -> None:
        self.first: Mask = np.frombuffer(first, np.uint32)
        self.changes, self.numbers = deque[Change](), count(START + 1)
        self._sandbox, self._subject = sandbox, f"a token's mask for {field}"
        self._lock, self._allowance = threading.Lock(), SLOWEST_MASK

    def ask(self, method: str, *arguments: int) -> Any:
        with self._lock:
            changes = [self.changes.popleft() for _ in range(len(self.changes))]
            self._allowance = min(SLOWEST_MASK, self._allowance + MEAN_MASK)
            answer = self._sandbox.call(self._subject, self._allowance, method, changes, *arguments)
            self._allowance = max(0, self._allowance - self._sandbox.spent)
            return answer


class Matcher:
    """Follows one reply through a grammar. It takes no memory until it has read a token."""

    def __init__(self, grammar: _Grammar) -> None:
        self._grammar, self._number = grammar, START

    def mask(self) -> Mask:
        if self._number == START:
            return self._grammar.first
        return np.frombuffer(self._grammar.ask("mask", self._number), np.uint32)

    def allows(self, token: int) -> bool:
        return self._grammar.ask("allows", self._number, token)

    def accept(self, token: int) -> None:
        if self._number == START:
            self._branch_from(START)
        self._grammar.changes.append(("accept", self._number, token))

    def copy(self) -> "Matcher":
        twin = Matcher(self._grammar)
        if self._number != START:
            twin._branch_from(self._number)
        return twin

    def _branch_from(self, original: int) -> None:
        changes, self._number = self._grammar.changes, next(self._grammar.numbers)
        changes.append(("copy", self._number, original))
        weakref.finalize(self, changes.append, ("drop", self._number, 0))
