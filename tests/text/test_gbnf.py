"""A GBNF grammar allows just its own sentences, by a recognizer that tries every way."""

import json
import random
from itertools import product

import pytest
from llguidance import LLParserLimits

from jaxinfer.text import matching
from jaxinfer.text.constraints import Answer, Constraint
from jaxinfer.text.gbnf import Lexeme, read_rules
from jaxinfer.text.lexemes import _leaves, regular_rules, with_lexemes
from tests.text.test_constraints import allows, matcher_for, vocabulary
from tests.text.test_tools import EOS

LETTERS, LONGEST = "abé", 4
TEXTS = {"".join(text) for size in range(LONGEST + 1) for text in product(LETTERS, repeat=size)}
SETS = {"[ab]": "ab", "[^a]": "bé", "[b-é]": "bé", ".": LETTERS, "[a]": "a", "[^è]": LETTERS}
COUNTS = {"*": range(9), "+": range(1, 9), "?": range(2), "{2}": [2], "{1,2}": [1, 2], "{0}": [0]}
COUNTS |= {"{2,}": range(2, 9)}
NAMES = ["root", "one", "two", "three"]


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def random_item(chance, names, depth):
    """Its GBNF, and a function from each rule's short sentences to its own."""
    kind = chance.choice(["text", "text", "set", "name", "name", *["group", "repeat"] * depth])
    if kind == "name" and names:
        name = chance.choice(names)
        return name, lambda known: known[name]
    if kind == "set":
        written = chance.choice(list(SETS))
        return written, lambda _: set(SETS[written])
    if kind == "group":
        written, sentences = random_ways(chance, names, depth - 1)
        return f"({written})", sentences
    if kind == "repeat":
        (written, once), count = random_item(chance, names, depth - 1), chance.choice(list(COUNTS))

        def repeated(known):
            runs, each = [{""}], once(known)
            while len(runs) <= max(COUNTS[count]):
                runs.append(joined(runs[-1], each))
            return set().union(*(runs[n] for n in COUNTS[count]))

        return written + count, repeated
    text = "".join(chance.choices(LETTERS, k=chance.choice([0, 1, 1, 1, 2, 2, 3])))
    return f'"{text}"', lambda _: {text}


def random_ways(chance, names, depth):
    ways = [
        [random_item(chance, names, depth) for _ in range(chance.randint(1, 3))]
        for _ in range(chance.randint(1, 3))
    ]

    def sentences(known):
        found = set()
        for way in ways:
            heads = {""}
            for _, tails in way:
                heads = joined(heads, tails(known))
            found |= heads
        return found

    return " | ".join(" ".join(written for written, _ in way) for way in ways), sentences


def random_grammar(seed):
    """Its first two rules may recur, and the others are regular."""
    chance = random.Random(seed)
    usable = [NAMES, NAMES, NAMES[3:], []]
    rules = {n: random_ways(chance, u, 1 + seed % 2) for n, u in zip(NAMES, usable, strict=True)}
    known = dict.fromkeys(rules, frozenset())
    while (more := {name: rule[1](known) for name, rule in rules.items()}) != known:
        known = more
    return "\n".join(f"{name} ::= {rule[0]}" for name, rule in rules.items()), known


def sentences_of(matcher, text="", rest=b""):
    """The short ones that its masks allow. `rest` is what the last letter still needs."""
    mask, encode = matcher.mask(), vocabulary()[0].encode
    if not rest and mask[EOS // 32] >> EOS % 32 & 1:
        yield text
    ways = [("", rest)] if rest else [(x, encode(x)) for x in LETTERS if len(text) < LONGEST]
    for letter, (token, *others) in ways:
        if mask[token // 32] >> token % 32 & 1:
            (twin := matcher.copy()).accept(token)
            yield from sentences_of(twin, text + letter, others)


def test_random_grammars_allow_just_their_sentences(seeds=range(150)):
    for seed in seeds:
        grammar, known = random_grammar(seed)
        if all(known.values()):  # or else a rule may force letters without end
            assert set(sentences_of(matcher_for(grammar=grammar))) == known["root"], grammar


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= "(" root ")" | "a" "bc" | "ab" "d"', "(abc)"),
        ('root ::= "(" root ")" | word [a-z] "!"\nword ::= [a-z]+', "(abc!)"),
        ('root ::= "(" root ")" | "if" [a-z] "!" | name "?"\nname ::= [a-z]+', "(ifx!)"),
        ('root ::= "(" root ")" | text "x" text\ntext ::= .*', f"({'ax' * 1500})"),
        ('root ::= "(" root ")" | chars\nchars ::= [^()] chars | ""', f"({'a' * 3000})"),
    ],
    ids=["literals", "run", "keyword", "ambiguous", "tail recursion"],
)
def test_no_longest_match_bars_a_sentence(grammar, text):
    assert allows(text, grammar=grammar)


TAGS = """
    root ::= "<" [a-z]+ ">" node* "</" [a-z]+ ">"
    node ::= root | text
    text ::= [^<]+
"""
MARKS = r"""
    root ::= inline+
    inline ::= text | "*" inline+ "*" | "[" inline+ "]"
    text ::= [^*\[\]]+
"""


@pytest.mark.parametrize(("grammar", "start"), [(TAGS, "<a>"), (MARKS, "*")], ids=["tags", "marks"])
def test_masks_do_not_slow_as_text_in_a_loop_goes_on(grammar, start, monkeypatch):
    """The parser counts its items, and fails past a limit."""
    monkeypatch.setattr(matching, "_LIMITS", LLParserLimits(max_items_in_row=200))
    tokenizer, _ = vocabulary()
    (matchers := matching.Matchers(tokenizer, 261, [EOS])).compile(
        Constraint(Answer("grammar", grammar))
    )
    changes = [("accept", matching.START, token) for token in tokenizer.encode(start + "a b" * 500)]
    assert any(matchers.mask(changes, matching.START))


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("[^]", "é", "ab"),
        ('[] | "x"', "x", "a"),
        ('[z-a] | "x"', "x", "m"),
        (r"[^\uD800-\uDFFF]+", "aé", ""),
        ('"plan\nstart: " [0-9]', "plan\nstart: 1", "1"),
    ],
)
def test_sets_and_literals_that_a_regex_or_lark_would_misread(body, good, bad):
    assert [allows(text, grammar=f"root ::= {body}") for text in (good, bad)] == [True, False]


def test_a_json_string_is_still_one_lexeme():
    grammar = r"""
        root ::= "[" gap (item ("," gap item)*)? "]" gap
        item ::= root | quote | [0-9]+ gap | "{" gap quote ":" gap item "}" gap
        quote ::= "\"" ([^"\\] | "\\" ["\\n] | "\\u" [0-9a-f]{4})* "\"" gap
        gap ::= ([ \n] gap)?
    """
    rules = read_rules(grammar, vocabulary()[0])
    parts = _leaves(with_lexemes(rules, regular_rules(rules))["item"])
    assert [part.item for part in parts if isinstance(part, Lexeme)].count(rules["quote"]) == 2
    assert allows(json.dumps([{"é\n": [12, "a"]}, []], indent=1), grammar=grammar)
