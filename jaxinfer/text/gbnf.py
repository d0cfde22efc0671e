"""Reading llama.cpp's GBNF."""

import re
from dataclasses import dataclass

from jaxinfer.config.nesting import MAX_NESTING
from jaxinfer.errors import RequestError
from jaxinfer.text.tokenizer import Tokenizer, token_id

_CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-trn\\"\[\]]|[^\\]"""
_PIECE = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^\]\\]|\\.)*)\]
    | (?P<token>!?<[^<>]*>)
    | (?P<count>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
    | (?P<mark>.)""",
    re.VERBOSE | re.DOTALL,
)
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?|.", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}
_LAST = 0x10FFFF
_SCALARS = (0, 0xD7FF), (0xE000, _LAST)


@dataclass(frozen=True)
class Name:
    name: str


@dataclass(frozen=True)
class Characters:
    ranges: tuple[tuple[int, int], ...]
    is_negated: bool = False


@dataclass(frozen=True)
class Tokens:
    ids: str  # as in `^1,5-7`


@dataclass(frozen=True)
class Repeat:
    item: "Item"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Group:
    ways: list[list["Item"]]


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A place where lexemes.py has found that an item may be read whole."""

    item: Repeat | Group


Item = str | Name | Characters | Tokens | Repeat | Group | Lexeme
Rules = dict[str, Group]


def read_rules(grammar: str, tokenizer: Tokenizer) -> Rules:
    rules: Rules = {}
    opened: list[Group] = []
    needed = ["root"]
    for piece in _PIECE.finditer(grammar):
        kind = str(piece.lastgroup)
        if kind == "rule" and not opened[1:]:
            opened = [Group([[]])]
            rules[piece[kind]] = opened[0]
        elif kind != "space" and not (opened and _add(opened, kind, piece[kind], tokenizer)):
            line = grammar.count("\n", 0, piece.start()) + 1
            raise _invalid(f"{piece[0][:40]!r} is not expected in line {line}")
        needed += [piece[kind]] * (kind == "name")
    if opened[1:]:
        raise _invalid("a bracket is not closed")
    if missing := next((name for name in needed if name not in rules), None):
        raise _invalid(f"the rule {missing[:100]} is not defined")
    return {name: _with_loop(name, body) for name, body in rules.items()}


def _add(opened: list[Group], kind: str, text: str, tokenizer: Tokenizer) -> bool:
    """To the innermost group. False if the piece cannot stand here."""
    items = opened[-1].ways[-1]
    match kind, text:
        case "name", _:
            items.append(Name(text))
        case "text", _:
            found = re.finditer(f"({_CHARACTER})|.", text, re.DOTALL)
            items.append("".join(chr(_code(character[1])) for character in found))
        case "set", _:
            found = _RANGE.finditer(text.removeprefix("^"))
            ranges = [(_code(ends[1]), _code(ends[2] or ends[1])) for ends in found]
            items.append(_characters(ranges, is_negated=text.startswith("^")))
        case "token", _:
            items.append(_tokens(text, tokenizer))
        case "count", _ if items and _repeats(items[-1]) < 3:
            counts = [n.strip() for n in _COUNTS.get(text, text[1:-1]).split(",")]
            items[-1] = Repeat(items[-1], int(counts[0]), int(counts[-1]) if counts[-1] else None)
        case "mark", ".":
            items.append(Characters(((0, _LAST),)))
        case "mark", "|":
            opened[-1].ways.append([])
        case "mark", "(" if len(opened) < MAX_NESTING:
            items.append(group := Group([[]]))
            opened.append(group)
        case "mark", ")" if opened[1:]:
            opened.pop()
        case _:
            return False
    return True


def _characters(ranges: list[tuple[int, int]], *, is_negated: bool) -> Characters:
    """A regex takes no empty set, no range that runs backwards, and no surrogate as an end."""
    parts = ((max(a, low), min(b, high)) for a, b in ranges for low, high in _SCALARS)
    kept = tuple((first, last) for first, last in parts if first <= last)
    return Characters(kept, is_negated) if kept else Characters(((0, _LAST),), not is_negated)


def _with_loop(name: str, body: Group) -> Group:
    """`a ::= x a | y` is `x* y`, whose cost to the parser does not grow with each `x`."""
    again, done = _by_ending(body, Name(name))
    return Group([[Repeat(Group(again), 0, None), Group(done)]]) if again and done else body


def _by_ending(item: Item, last: Name) -> tuple[list[list[Item]], list[list[Item]]]:
    """Its ways that end with `last`, without that, and its other ways."""
    match item:
        case Name() if item == last:
            return [[]], []
        case Repeat(inner, 0, 1):
            return _by_ending(Group([[inner], []]), last)
        case Group(ways):
            again, done = [], []
            for way in ways:
                some, others = _by_ending(way[-1] if way else "", last)
                if some:
                    again.append([*way[:-1], Group(some)])
                if others:
                    done.append([*way[:-1], Group(others)] if some else way)
            return again, done
    return [], [[item]]


def _repeats(item: Item) -> int:
    return 1 + _repeats(item.item) if isinstance(item, Repeat) else 0


def _code(written: str | None) -> int:
    if written is None:
        raise _invalid("it has an unknown escape")
    if len(written) > 2:
        return min(int(written[2:], 16), _LAST)
    return ord(_ESCAPES.get(written[1:], written[-1]))


def _tokens(written: str, tokenizer: Tokenizer) -> Tokens:
    spelling = written.removeprefix("!")
    listed = re.fullmatch(r"<\[([0-9,-]+)\]>", spelling)
    if (ids := listed[1] if listed else token_id(tokenizer, spelling)) is None:
        raise _invalid(f"{spelling[:100]} is not one token")
    return Tokens(f"{'^' * written.startswith('!')}{ids}")


def _invalid(reason: str) -> RequestError:
    return RequestError(f"grammar is not valid GBNF: {reason}")
