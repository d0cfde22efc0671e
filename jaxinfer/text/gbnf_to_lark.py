"""GBNF's rules in llguidance's Lark: its lexemes as terminals, and the rest by the character."""

from functools import reduce

from jaxinfer.errors import RequestError
from jaxinfer.text.gbnf import Characters, Group, Item, Lexeme, Name, Repeat, Rules, Tokens
from jaxinfer.text.gbnf_loops import without_runs_in_loops
from jaxinfer.text.lark import Lark, quoted
from jaxinfer.text.lexemes import regular_rules, with_lexemes

MAX_RECURSIVE_RULES = 10_000

Symbols = list[str]


def to_lark(rules: Rules) -> str:
    if len(rules) - len(regular := regular_rules(rules)) > MAX_RECURSIVE_RULES:
        raise RequestError(
            f"grammar has more than {MAX_RECURSIVE_RULES} rules that lead to recursion"
        )
    writer = _Writer(rules := without_runs_in_loops(rules, regular))
    for name, body in with_lexemes(rules, regular_rules(rules)).items():
        writer.lark.define(writer.names[name], writer.choice([], body))
    return writer.whole()


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._rules, self.lark = rules, Lark({})
        self.names = {name: self.lark.reserve("rule") for name in rules}
        self._terminals: dict[Item, str] = {}
        self._unwritten: list[Item] = []  # of those

    def whole(self) -> str:
        while self._unwritten:
            item = self._unwritten.pop()
            self.lark.define(self._terminals[item], self._expression(item))
        return "\n".join([f"start: {self.names['root']}", *self.lark.rules])

    def choice(self, before: Symbols, item: Item) -> str:
        """The body of a rule for `before` and then the item."""
        ways = item.ways if isinstance(item, Group) else [[item]]
        return " | ".join(_joined(reduce(self.extended, way, [*before])) for way in ways)

    def extended(self, before: Symbols, item: Item) -> Symbols:
        """`before`, which it may change, and then the item.

        A choice or a loop takes in all that comes before it. It then begins where its rule does,
        so the parser need not keep each place at which an ambiguous one could have begun.
        """
        lark = self.lark
        match item:
            case Group([way]):
                return reduce(self.extended, way, before)
            case Group():
                head = [lark.rule("head", _joined(before))] if before[1:] else before
                return [lark.rule("choice", self.choice(head, item))]
            case Repeat(inner, 0, 1):
                return self.extended(before, Group([[inner], []]))
            case Repeat(inner, 0 | 1 as least, None):
                again = lark.reserve("again")
                loop = lark.rule("loop", f"{_joined(before)} | {again}")
                lark.define(again, self.choice([loop], inner))
                return [again if least else loop]
            case Repeat(inner):
                before.append(_counted(lark.rule("part", self.choice([], inner)), item))
            case Lexeme(inner):
                before.append(self._terminal(inner))
            case Name(name):
                before.append(self.names[name])
            case str():
                before += map(quoted, item)
            case _:
                before.append(self._expression(item))
        return before

    def _terminal(self, item: Item) -> str:
        if item not in self._terminals:
            self._terminals[item] = self.lark.reserve("LEXEME")
            self._unwritten.append(item)
        return self._terminals[item]

    def _expression(self, item: Item) -> str:
        match item:
            case Name(name):
                return self._terminal(self._rules[name])
            case Lexeme(inner):
                return self._terminal(inner)
            case Characters(ranges, is_negated):
                inner_text = "".join(rf"\U{first:08X}-\U{last:08X}" for first, last in ranges)
                return f"/[{'^' * is_negated}{inner_text}]/"
            case Tokens(ids):
                return f"<[{ids}]>"
            case Repeat(Repeat() as inner):
                return _counted(self._terminal(inner), item)
            case Repeat(inner):
                return _counted(self._part(inner), item)
            case Group(ways):
                return " | ".join(_joined(list(map(self._part, way))) for way in ways)
        return quoted(item)

    def _part(self, item: Item) -> str:
        """A group has a terminal of its own, as Lark's brackets may nest less deeply."""
        return self._terminal(item) if isinstance(item, Group) else self._expression(item)


def _counted(symbol: str, repeat: Repeat) -> str:
    return '""' if repeat.most == 0 else f"{symbol}{{{repeat.least},{repeat.most or ''}}}"


def _joined(symbols: Symbols) -> str:
    return " ".join(symbols) or '""'
