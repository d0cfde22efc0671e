"""Rewriting a GBNF loop over runs, such as `(tag | text)*` where `text ::= [^<]+`.

A run may follow a run there, so the parser would keep each place where the last could have begun,
and masks would grow slower with the reply. `(a | x+)*` is also `x* (a x*)*`, which is plain.
"""

from typing import NamedTuple

from jaxinfer.text.gbnf import Group, Item, Name, Repeat, Rules

_DEEPEST = 8  # rules, through which a loop is searched for runs


class _Choices(NamedTuple):
    runs: list[Item]  # the `x` of each `x+` or `x*`
    others: list[Item]
    may_be_empty: bool = False


def without_runs_in_loops(rules: Rules, regular: set[str]) -> Rules:
    """The same sentences. Regular rules stay, as the lexer does not mind."""
    return _Rewriter(rules).rewritten(regular)


class _Rewriter:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._choices = rules, dict[str, _Choices]()
        self._unwritten: Rules = {}

    def rewritten(self, regular: set[str]) -> Rules:
        done = {name: body for name, body in self._rules.items() if name in regular}
        self._unwritten = {name: body for name, body in self._rules.items() if name not in regular}
        while self._unwritten:
            name, body = self._unwritten.popitem()
            done[name] = self._group(body)
        return done

    def _group(self, group: Group) -> Group:
        return Group([list(map(self._item, way)) for way in group.ways])

    def _item(self, item: Item) -> Item:
        match item:
            case Repeat(inner, 0 | 1 as least, None) if (its := self._split(inner, 0)).runs:
                unit = its.runs[0] if len(its.runs) == 1 else Group([[x] for x in its.runs])
                run, least = Repeat(unit, 0, None), least * (not its.may_be_empty)
                if not its.others:
                    return Repeat(unit, least, None)
                other = self._group(Group([[each] for each in its.others]))
                ways: list[list[Item]] = [[run, Repeat(Group([[other, run]]), least, None)]]
                return Group([*ways, [Repeat(unit, 1, None)]] if least else ways)
            case Repeat(inner, least, most):
                return Repeat(self._item(inner), least, most)
            case Group():
                return self._group(item)
        return item

    def _split(self, item: Item, depth: int) -> _Choices:
        match item:
            case Repeat(inner, 0 | 1 as least, None):
                return _Choices([inner], [], not least)
            case Name(name) if depth < _DEEPEST:
                return self._of_rule(name, depth)
            case Group(ways):
                each = [
                    self._split(way[0], depth) if len(way) == 1 else _Choices([], [Group([way])])
                    for way in ways
                ]
                runs, others = (
                    [x for c in each for x in c.runs],
                    [x for c in each for x in c.others],
                )
                return _Choices(runs, others, any(c.may_be_empty for c in each))
        return _Choices([], [item])

    def _of_rule(self, name: str, depth: int) -> _Choices:
        """Its other choices become a rule, as they may hold the very loop that is rewritten."""
        if name not in self._choices:
            self._choices[name] = _Choices([], [Name(name)])  # also while it is being split
            if (its := self._split(self._rules[name], depth + 1)).runs:
                rest = f"{name} but its runs"
                if its.others:
                    self._unwritten[rest] = Group([[each] for each in its.others])
                self._choices[name] = its._replace(others=[Name(rest)] if its.others else [])
        return self._choices[name]
