"""Which parts of a GBNF grammar may be lexemes, without a change to what it means.

A lexeme's masks are many times faster than those of single characters. But the lexer takes all the
characters that it can and never goes back, where GBNF tries every way. The two agree if
- no other lexeme or character that is allowed in a lexeme's place begins as it does, and
- no character can both continue a whole lexeme and follow it.

Each regular part starts as a lexeme, and is taken apart for as long as it breaks one of these. The
test runs on an automaton that allows more than the grammar, so it errs only towards taking apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import or_
from typing import NamedTuple

from jaxinfer.text.gbnf import Characters, Group, Item, Lexeme, Name, Repeat, Rules, Tokens

_WIDE, _TOKEN = 128, 129  # in a set of characters, the bits for all beyond ASCII and for any token
_STEPS, _STEPS_EACH = 200_000, 10  # that the test may take: in all, and for each character or name


def regular_rules(rules: Rules) -> set[str]:
    """Those that reach no recursion and no token."""
    leaves = {name: list(_leaves(body)) for name, body in rules.items()}
    uses = {name: [x.name for x in its if isinstance(x, Name)] for name, its in leaves.items()}
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # it still gives all that lies outside the cycles
        sorter.prepare()
    regular: set[str] = set()
    while ready := [name for name in sorter.get_ready() if Tokens not in map(type, leaves[name])]:
        regular.update(ready)
        sorter.done(*ready)
    return regular


def with_lexemes(rules: Rules, regular: set[str]) -> dict[str, Item]:
    """The rules that are left to the parser. A grammar too intricate to test gets no lexemes."""
    if "root" in regular:
        return {"root": Lexeme(rules["root"])}
    try:
        return _Analysis(rules, regular).settled()
    except (_TooIntricate, RecursionError):
        return dict(rules)


class _TooIntricate(Exception):
    pass


@dataclass(eq=False, slots=True)
class _State:
    """It reads one of its `characters`, or a lexeme that begins with one. With none, it forks."""

    following: list["_State"] = field(default_factory=list)
    characters: int = 0
    lexeme: Lexeme | None = None


_Row = frozenset[_State]  # those that may read next
_END = _State(characters=1 << _TOKEN + 1)


class _Edges(NamedTuple):
    may_be_empty: bool
    first: int  # the characters that can begin it
    further: int  # those that can continue it once it is whole


class _Analysis:
    def __init__(self, rules: Rules, regular: set[str]) -> None:
        self._rules, self._regular = rules, regular
        size = sum(_size(leaf) for body in rules.values() for leaf in _leaves(body))
        self._steps = _STEPS + _STEPS_EACH * size
        self._edges: dict[Item, _Edges] = {}
        self._ends: dict[str, tuple[_State, _State]] = {}  # of each rule of the parser's

    def settled(self) -> dict[str, Item]:
        bodies = {n: self._apart(body) for n, body in self._rules.items() if n not in self._regular}
        while contested := self._contested(bodies):
            bodies = {name: self._without(contested, body) for name, body in bodies.items()}
        return bodies

    def _apart(self, item: Item) -> Item:
        """With its own parts as lexemes, where they are regular."""
        match item:
            case Repeat(inner, least, most):
                return Repeat(self._whole(inner), least, most)
            case Group(ways):
                return Group([list(map(self._whole, way)) for way in ways])
        return item

    def _whole(self, item: Item) -> Item:
        if isinstance(item, Name) and item.name in self._regular:
            return Lexeme(self._rules[item.name])
        if isinstance(item, Repeat | Group) and all(map(self._is_regular, _leaves(item))):
            return Lexeme(item)
        return self._apart(item)

    def _is_regular(self, leaf: Item) -> bool:
        self._spend(1)
        return leaf.name in self._regular if isinstance(leaf, Name) else type(leaf) is not Tokens

    def _without(self, contested: set[Lexeme], item: Item) -> Item:
        match item:
            case Lexeme(inner) if item in contested:
                return self._apart(inner)
            case Repeat(inner, least, most):
                return Repeat(self._without(contested, inner), least, most)
            case Group(ways):
                return Group([[self._without(contested, part) for part in way] for way in ways])
        return item

    def _contested(self, bodies: dict[str, Item]) -> set[Lexeme]:
        """Here a rule returns to every place that names it."""
        self._ends = {name: (_State(), _State()) for name in bodies}
        for name, (entry, leaving) in self._ends.items():
            entry.following.append(self._state(bodies[name], leaving))
        contested: set[Lexeme] = set()
        for readers, after in self._moves(self._row([self._state(Name("root"), _END)])):
            lexemes = [state.lexeme for state in readers if state.lexeme]
            if lexemes and (after is None or self._of(lexemes[0]).further & _characters(after)):
                contested.update(lexemes)
        return contested

    def _of(self, lexeme: Lexeme) -> _Edges:
        if (item := lexeme.item) not in self._edges:
            first = self._row([self._state(item, _END)])
            rows = {first, *(after for _, after in self._moves(first) if after)}
            further = _characters(state for row in rows if _END in row for state in row)
            self._edges[item] = _Edges(_END in first, _characters(first), further)
        return self._edges[item]

    def _state(self, item: Item, then: _State) -> _State:
        """That reads the item and goes on to `then`. Here any count above 1 has no limit."""
        self._spend(_size(item))
        match item:
            case Lexeme():
                edges = self._of(item)
                return _State([_State([then], edges.first, item), *[then] * edges.may_be_empty])
            case Name(name) if name in self._regular:
                return self._state(self._rules[name], then)
            case Name(name):
                entry, leaving = self._ends[name]
                leaving.following.append(then)
                return entry
            case Characters(ranges, is_negated):
                mask = reduce(or_, (_mask(*ends) for ends in ranges), 0)
                return _State([then], mask ^ _mask(0, _WIDE) | 1 << _WIDE if is_negated else mask)
            case Tokens():
                return _State([then], 1 << _TOKEN)
            case Repeat(_, _, 0):
                return then
            case Repeat(inner, least, most):
                start = self._state(inner, end := _State([then]))
                end.following += [start] * (most != 1)
                return start if least else _State([start, then])
            case Group(ways):
                return _State([self._sequence(way, then) for way in ways])
        for code in map(ord, reversed(item)):
            then = _State([then], _mask(code, code))
        return then

    def _sequence(self, way: list[Item], then: _State) -> _State:
        for item in reversed(way):
            then = self._state(item, then)
        return then

    def _moves(self, first: _Row) -> Iterator[tuple[_Row, _Row | None]]:
        """Each set of states that read one character together, and the row that they lead to.

        There is none if they would read different lexemes, which need not end together.
        """
        rows, seen = [first], set[_Row]()
        while rows:
            for readers in self._by_character(rows.pop()) - seen:
                seen.add(readers)
                by_item = defaultdict[Item | None, list[_State]](list)
                for state in readers:
                    by_item[state.lexeme and state.lexeme.item] += state.following
                rows += map(self._row, by_item.values())
                yield readers, rows[-1] if len(by_item) == 1 else None

    def _by_character(self, row: _Row) -> set[_Row]:
        alike = {_characters(row)} - {0}
        for mask in {state.characters for state in row}:
            alike = {part for whole in alike for part in (whole & mask, whole & ~mask) if part}
        self._spend(len(row) * len(alike) // 8)
        return {frozenset(state for state in row if state.characters & some) for some in alike}

    def _row(self, states: list[_State]) -> _Row:
        seen = set()
        while states:
            if (state := states.pop()) not in seen:
                seen.add(state)
                states += () if state.characters else state.following
        self._spend(len(seen))
        return frozenset(state for state in seen if state.characters)

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _TooIntricate


def _characters(states: Iterable[_State]) -> int:
    return reduce(or_, (state.characters for state in states if state is not _END), 0)


def _mask(first: int, last: int) -> int:
    return max(0, (2 << min(last, _WIDE)) - (1 << min(first, _WIDE)))


def _size(item: Item) -> int:
    return 1 + len(item) if isinstance(item, str) else 1


def _leaves(item: Item) -> Iterator[Item]:
    waiting = [item]
    while waiting:
        match waiting.pop():
            case Repeat(inner):
                waiting.append(inner)
            case Group(ways):
                waiting += (part for way in ways for part in way)
            case leaf:
                yield leaf
