"""Keeping a control token's spelling in a message from becoming that token.

A mark goes into each such spelling, so that the tokenizer does not recognise it. The tokenizer then
drops the mark before it splits the text, which is thus encoded like any other.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers

MARK = "\ufdd0\ufdd1"  # Unicode reserves these for a program's own use
MARK_IN_JSON = json.dumps(MARK)[1:-1]


class Defuser:
    def __init__(self, spellings: Collection[str]) -> None:
        any_spelling = "|".join(map(re.escape, spellings)) or "(?!)"
        firsts = re.escape("".join({spelling[0] for spelling in spellings})) or "."
        self._pattern = re.compile(f"[{firsts}](?<=(?={any_spelling}).)", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        """Marks every string in a JSON value."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{MARK}", value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def dropping_marks(original: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    description = json.loads(original.to_str())
    for token in description["added_tokens"]:  # or they would be looked for once the marks are gone
        token["normalized"] &= not (token["special"] or is_markup(token["content"]))
    twin = tokenizers.Tokenizer.from_str(json.dumps(description))
    steps = [normalizers.Replace(MARK, ""), twin.normalizer]
    twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return twin


def is_markup(spelling: str) -> bool:
    return spelling[0] + spelling[-1] in ("<>", "[]")
