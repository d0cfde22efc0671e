"""Keeping a JSON object's keys distinct, which no grammar can, so that `minProperties` holds."""

from typing import NamedTuple


class Keys(NamedTuple):
    """Where a JSON text has got to. A string has one spelling, as `\\u` is not allowed."""

    opened: tuple[frozenset[bytes] | None, ...] = ()  # each object's keys, and None for an array
    string: bytes | None = None  # that is being written
    is_escaped: bool = False
    is_key: bool = False  # this string, or else the next

    def after(self, text: bytes) -> "Keys | None":
        """None if the text repeats a key."""
        opened, string, is_escaped, is_key = self
        for letter in (text[i : i + 1] for i in range(len(text))):
            if string is None:
                if letter in b"{[":
                    opened += (frozenset() if letter == b"{" else None,)
                elif letter in b"]}":
                    opened = opened[:-1]
                if letter in b"{[,:":
                    is_key = letter != b":"
                string = b"" if letter == b'"' else None
            elif is_escaped or letter != b'"':
                string += letter * is_key
                is_escaped = letter == b"\\" and not is_escaped
            else:
                if is_key and opened and (keys := opened[-1]) is not None:
                    if string in keys:
                        return None
                    opened = (*opened[:-1], keys | {string})
                string = None
        return Keys(opened, string, is_escaped, is_key)
