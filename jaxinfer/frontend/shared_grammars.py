"""One compiled grammar, and the masks that it has given, for all rows of a batch with a constraint.

A row fares as it would alone. If another has spent the grammar's credit or overrun its sandbox,
later rows get a new one, and those that are running compile their own.
"""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from jaxinfer.errors import EngineError
from jaxinfer.sampling.metadata import Mask
from jaxinfer.sampling.sampler import NotReady
from jaxinfer.text.constraints import Constraint
from jaxinfer.text.grammars import Matcher
from jaxinfer.text.sandbox import Overrun

Compile = Callable[[Constraint], Matcher]

_MOST_GRAMMARS = 8
_MOST_MASKS, _DEEPEST = 512, 64  # that are kept; and the tokens after which replies have parted
_ROWS_A_SANDBOX = 4096  # as its lexer grows with all that it reads


class _Choices(NamedTuple):
    mask: Mask
    forced: list[int]


def shared(compile: Compile) -> Compile:
    """One that compiles each constraint once. Any thread may use it."""
    slots, compiling = lru_cache(_MOST_GRAMMARS)(lambda _: list[_Grammar]()), threading.Lock()

    def compile_once(constraint: Constraint) -> Matcher:
        try:
            spelling = repr(constraint)  # `==` would overlook the order of properties
        except RecursionError:
            return compile(constraint)  # which says what the limit is
        with compiling:
            if not (slot := slots(spelling)):
                slot.append(_Grammar(partial(compile, constraint)))
        return _SharedMatcher(slot[0])

    return compile_once


class _Grammar:
    def __init__(self, compile: Callable[[], Matcher]) -> None:
        self.compile, self._renewing = compile, threading.Lock()
        self.start, self.rows = compile(), 0
        self.first = _Choices(self.start.mask(), self.start.forced_tokens())
        self.known: dict[tuple[int, ...], _Choices] = {}  # by the reply so far

    def renew(self, worn: Matcher | None) -> None:
        with self._renewing:
            if self.start is worn:
                self.start, self.rows = self.compile(), 0


class _SharedMatcher(Matcher):
    """It asks a sandbox only where no other row has been."""

    def __init__(self, grammar: _Grammar) -> None:
        self._shared = grammar
        self._tokens: tuple[int, ...] = ()
        self._next: _Choices | None = grammar.first
        self._inner: Matcher | None = None
        self._read = 0  # of the tokens, by the inner matcher
        self._origin: Matcher | None = None  # of which that is a copy, if others may be too

    def mask(self) -> Mask:
        return (self._known() or self._wait()).mask

    def mask_at_once(self) -> Mask:
        return self._at_once().mask

    def forced_tokens(self) -> list[int]:
        return self._at_once().forced

    def accept(self, token: int) -> None:
        self._tokens, self._next = (*self._tokens, token), None

    def copy(self) -> Matcher:
        twin = _SharedMatcher(self._shared)
        vars(twin).update(vars(self), _inner=self._inner and self._inner.copy())
        return twin

    def _known(self) -> _Choices | None:
        self._next = self._next or self._shared.known.get(self._tokens)
        return self._next

    def _at_once(self) -> _Choices:
        if known := self._known():
            return known
        if not self._inner and self._shared.rows >= _ROWS_A_SANDBOX:
            raise NotReady(self.mask)
        try:
            return self._ask(Matcher.mask_at_once)
        except (NotReady, Overrun, EngineError):
            raise NotReady(self.mask) from None

    def _wait(self) -> _Choices:
        self._caught_up()
        self._shared.renew(self._origin)
        try:
            return self._ask(Matcher.mask)
        except (Overrun, EngineError):
            if self._origin is None:
                raise
        self._inner, self._read, self._origin = self._shared.compile(), 0, None
        return self._ask(Matcher.mask)

    def _ask(self, mask_of: Callable[[Matcher], Mask]) -> _Choices:
        inner, known = self._caught_up(), self._shared.known
        self._next = _Choices(mask_of(inner), inner.forced_tokens())
        if len(self._tokens) <= _DEEPEST:
            if len(known) >= _MOST_MASKS:  # those that matter are soon back
                known.clear()
            known[self._tokens] = self._next
        return self._next

    def _caught_up(self) -> Matcher:
        if self._inner is None:
            self._origin = self._shared.start
            self._inner, self._shared.rows = self._origin.copy(), self._shared.rows + 1
        for token in self._tokens[self._read :]:
            self._inner.accept(token)
        self._read = len(self._tokens)
        return self._inner
