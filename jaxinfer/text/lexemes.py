"""GBNF's rules in llguidance's Lark, with as many of them lexemes as can be.

Lexemes are much faster, but each takes all the characters that it can, which a rule in GBNF does
not. So a rule is no lexeme if what follows it could also continue it. But where that is true of
most characters, as in `text+`, a rule could end anywhere, which overwhelms llguidance's parser.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from operator import or_
from typing import NamedTuple

from jaxinfer.text.gbnf import Characters, Group, Item, Name, Repeat, Tokens
from jaxinfer.text.lark import quoted

_WIDE = 128  # a set of characters is a mask, in which this bit stands for all beyond ASCII
_MOST_CONTESTED = 16  # characters that both continue a rule and follow it: digits, but not letters


class _Edges(NamedTuple):
    may_be_empty: bool = False
    first: int = 0  # the characters that can begin it
    further: int = 0  # those that can continue it once it is whole


def to_lark(rules: dict[str, Group]) -> str:
    lexemes = _Analysis(rules).lexemes()
    names = {name: f"{'RULE' if name in lexemes else 'rule'}_{i}" for i, name in enumerate(rules)}

    def spelt(item: Item) -> str:
        match item:
            case Name(name):
                return names[name]
            case Characters(ranges, is_negated):
                inner = "".join(rf"\U{first:08X}-\U{last:08X}" for first, last in ranges)
                return f"/[{'^' * is_negated}{inner}]/"
            case Tokens(ids):
                return f"<[{ids}]>"
            case Repeat(_, _, 0):
                return '""'
            case Repeat(part, least, most):
                atom = Group([[part]]) if isinstance(part, Repeat) else part
                return f"{spelt(atom)}{{{least},{most or ''}}}"
            case Group(ways):
                return "({})".format(" | ".join(" ".join(map(spelt, w)) or '""' for w in ways))
        return quoted(item)

    lines = [f"{names[name]}: {spelt(body)[1:-1]}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


class _Analysis:
    def __init__(self, rules: dict[str, Group]) -> None:
        self._rules = rules
        self._edges = dict.fromkeys(rules, _Edges())
        self._uses = {name: list(_leaves(body)) for name, body in rules.items()}
        self._users: dict[str, set[str]] = {name: set() for name in rules}
        for name, leaves in self._uses.items():
            for used in _names(leaves):
                self._users[used].add(name)

    def lexemes(self) -> set[str]:
        regular, stale = self._regular(), set(self._rules)
        if "root" in regular:  # then nothing follows the one lexeme
            return regular
        while stale:
            edges = self._of(self._rules[name := stale.pop()])
            if edges != self._edges[name]:
                self._edges[name] = edges
                stale |= self._users[name]

        follows, stale = {"root": 0}, {"root"}
        while stale:
            name = stale.pop()
            contested = (self._edges[name].further & follows[name]).bit_count()
            if name in regular and not 0 < contested <= _MOST_CONTESTED:
                continue
            regular.discard(name)
            for used, after in self._followed(self._rules[name], follows[name]):
                if follows.get(used) != (wider := follows.get(used, 0) | after):
                    follows[used] = wider
                    stale.add(used)
        return self._regular(barred=self._rules.keys() - regular)

    def _regular(self, barred: set[str] | None = None) -> set[str]:
        """The rules that reach no recursion, no token and none that is barred."""
        barred = {*(barred or ()), *(n for n, u in self._uses.items() if Tokens in map(type, u))}
        sorter = TopologicalSorter({name: _names(leaves) for name, leaves in self._uses.items()})
        with suppress(CycleError):  # it still gives all that lies outside the cycles
            sorter.prepare()
        regular: set[str] = set()
        while ready := [name for name in sorter.get_ready() if name not in barred]:
            regular.update(ready)
            sorter.done(*ready)
        return regular

    def _of(self, item: Item) -> _Edges:
        match item:
            case Name(name):
                return self._edges[name]
            case Characters(ranges, is_negated):
                mask = reduce(or_, (_mask(*ends) for ends in ranges), 0)
                return _Edges(False, mask ^ _mask(0, _WIDE) | 1 << _WIDE if is_negated else mask)
            case Tokens():
                return _Edges()
            case Repeat(inner, least, most):
                empty, first, further = self._of(inner)
                return _Edges(empty or not least, first, further | first * (least != most))
            case Group(ways):
                each = [reduce(_then, map(self._of, way), _Edges(True)) for way in ways]
                empty, first, further = (reduce(or_, column) for column in zip(*each, strict=True))
                return _Edges(empty, first, further | first * empty)
        return _Edges(False, _mask(ord(item[0]), ord(item[0]))) if item else _Edges(True)

    def _followed(self, item: Item, after: int) -> Iterator[tuple[str, int]]:
        """Each rule that it names, with the characters that can come next."""
        match item:
            case Name(name):
                yield name, after
            case Repeat(inner, _, most):
                yield from self._followed(inner, after | self._of(inner).first * (most != 1))
            case Group(ways):
                for way in ways:
                    next_ones = after
                    for part in reversed(way):
                        yield from self._followed(part, next_ones)
                        edges = self._of(part)
                        next_ones = edges.first | next_ones * edges.may_be_empty


def _then(one: _Edges, other: _Edges) -> _Edges:
    return _Edges(
        one.may_be_empty and other.may_be_empty,
        one.first | other.first * one.may_be_empty,
        other.further | (one.further | other.first) * other.may_be_empty,
    )


def _mask(first: int, last: int) -> int:
    return max(0, (2 << min(last, _WIDE)) - (1 << min(first, _WIDE)))


def _leaves(item: Item) -> Iterator[Item]:
    match item:
        case Repeat(inner):
            yield from _leaves(inner)
        case Group(ways):
            yield from (leaf for way in ways for part in way for leaf in _leaves(part))
        case _:
            yield item


def _names(leaves: list[Item]) -> list[str]:
    return [leaf.name for leaf in leaves if isinstance(leaf, Name)]
