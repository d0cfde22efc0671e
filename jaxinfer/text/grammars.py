"""A request's grammar, compiled in a sandbox of its own, and the masks that it gives there."""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np

from jaxinfer.config.nesting import check_nesting
from jaxinfer.errors import RequestError
from jaxinfer.sampling.metadata import Mask, has_token
from jaxinfer.sampling.sampler import NotReady
from jaxinfer.text.constraints import Constraint, check_size
from jaxinfer.text.matching import START, Change, Choices, Matchers
from jaxinfer.text.sandbox import Overrun, Sandbox, Sandboxes, wait_for
from jaxinfer.text.tokenizer import Tokenizer

COMPILING_SECONDS, _QUICK_SECONDS, SLOWEST_MASK = 10.0, 0.25, 1.0  # of processor time
_MOST_QUICK_CHARACTERS = 2**16
# The engine waits for a grammar's masks until one takes longer than its patience, or until those
# that took more than the mean have used up the credit.
PATIENCE, _MEAN_MASK, _CREDIT = 0.05, 0.001, 0.1
_MEMORY = 2**31


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Sequence[int]) -> None:
        """The trie of all tokens takes up to a second to build, so that waits for the first use."""
        host = f"{Matchers.__module__}:{Matchers.__name__}"
        self._sandboxes = Sandboxes(host, tokenizer, vocabulary, list(ends), memory=_MEMORY)
        self._quick, self._slow = threading.Semaphore(4), threading.Semaphore(1)
        self.close = self._sandboxes.close

    def compile(self, constraint: Constraint) -> "Matcher":
        """One that is large, or is not done quickly, goes to a queue of its like."""
        size = 0
        if answer := constraint.answer:
            if isinstance(answer.given, str):
                size = len(check_size(answer.given, answer.field))
            check_nesting(answer.given, answer.field)
        if size <= _MOST_QUICK_CHARACTERS:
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

    def __init__(self, sandbox: Sandbox, field: str, first: Choices) -> None:
        self.first = first
        self.changes, self.numbers = deque[Change](), count(START + 1)
        self._sandbox, self._subject = sandbox, f"a token's mask for {field}"
        self._lock, self._credit = threading.Lock(), _CREDIT
        self._is_abandoned = False  # the last question, whose answer is still to come

    def choices(self, number: int) -> Choices:
        with self._lock:
            if self._is_abandoned:
                self._is_abandoned = False
                with suppress(RequestError):  # it may have been about a draft
                    self._sandbox.receive()
            self._ask(number)
            return self._sandbox.receive()

    def quick_choices(self, number: int) -> Choices | None:
        if self._credit <= 0 or not self._lock.acquire(timeout=PATIENCE):
            return None
        try:
            if self._is_abandoned:
                return None
            self._ask(number)
            if not self._sandbox.has_answered(PATIENCE):
                self._credit, self._is_abandoned = 0, True
                return None
            choices = self._sandbox.receive()
            self._credit = min(_CREDIT, self._credit + _MEAN_MASK) - self._sandbox.spent
            return choices
        finally:
            self._lock.release()

    def _ask(self, number: int) -> None:
        changes = [self.changes.popleft() for _ in range(len(self.changes))]
        self._sandbox.send(self._subject, SLOWEST_MASK, "mask", changes, number)


class Matcher:
    """Follows one reply through a grammar. It takes no memory until it has read a token."""

    def __init__(self, grammar: _Grammar) -> None:
        self._grammar, self._number = grammar, START
        self._choices: Choices | None = grammar.first

    def mask(self) -> Mask:
        self._choices = self._choices or self._grammar.choices(self._number)
        return np.frombuffer(self._choices.mask, np.uint32)

    def mask_at_once(self) -> Mask:
        """This and the next are for the engine's thread."""
        return np.frombuffer(self._choices_at_once().mask, np.uint32)

    def forced_tokens(self) -> list[int]:
        return self._choices_at_once().forced

    def _choices_at_once(self) -> Choices:
        self._choices = self._choices or self._grammar.quick_choices(self._number)
        if self._choices is None:
            raise NotReady(self.mask)
        return self._choices

    def allows(self, token: int) -> bool:
        return has_token(self.mask(), token)

    def accept(self, token: int) -> None:
        if self._number == START:
            self._branch_from(START)
        self._grammar.changes.append(("accept", self._number, token))
        self._choices = None

    def copy(self) -> "Matcher":
        twin = Matcher(self._grammar)
        twin._choices = self._choices
        if self._number != START:
            twin._branch_from(self._number)
        return twin

    def _branch_from(self, original: int) -> None:
        changes, self._number = self._grammar.changes, next(self._grammar.numbers)
        changes.append(("copy", self._number, original))
        weakref.finalize(self, changes.append, ("drop", self._number, 0))
