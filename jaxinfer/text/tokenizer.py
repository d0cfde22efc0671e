"""Encoding text, and decoding tokens whole or as they arrive."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby

import tokenizers

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.text.controls import MARK, dropping_marks

# Byte-level BPE spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}

_MOST_HELD, _LONGEST_CHARACTER = 16, 4  # tokens


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"tokenizer.json is not valid: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self._json, self._texts = tokenizer_json, dict[int, str]()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Tokenizer, (self._json,)

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or other special token."""
        return _encode(self._inner, text)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        try:
            if not self._misread or self._misread.isdisjoint(ids):
                return self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
            shown = [i for i in ids if not (skip_special_tokens and self._is_special(i))]
            return "".join(
                "".join(self._added[i].content for i in run)
                if is_misread
                else self.decode(list(run))
                for is_misread, run in groupby(shown, self._misread.__contains__)
            )
        except (OverflowError, TypeError):
            raise RequestError("decode takes a list of token ids") from None

    @cached_property
    def _tidies(self) -> bool:
        """Whether a space goes once punctuation follows it, by `clean_up_tokenization_spaces`."""
        return bool(decoder := self._inner.decoder) and decoder.decode(["a", " ."]) == "a."

    def _is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    @cached_property
    def _misread(self) -> frozenset[int]:
        """Added tokens such as "Zürich", whose ü the library would take for the byte that it spells
        in other tokens. One that also comes of merging those bytes does stand for them."""
        return frozenset(
            number
            for number, token in self._added.items()
            if not token.content.isascii()
            and self._is_byte_level
            and (text := self._inner.decode([number], skip_special_tokens=False)) != token.content
            and self.encode(text) != [number]
        )

    def _text_anywhere(self, token: int) -> str:
        """If it is whole characters and no other token can change those, or else nothing."""
        if (text := self._texts.get(token)) is None:
            is_fixed = isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel)
            text = self.decode([token], skip_special_tokens=True) if is_fixed else ""
            text = self._texts[token] = "" if "\ufffd" in text else text
        return text

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._inner.get_vocab()))

    @cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return self._inner.get_added_tokens_decoder()

    @cached_property
    def _dropping_marks(self) -> tokenizers.Tokenizer:
        return dropping_marks(self._inner)

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in repr(self._inner.decoder)


def _encode(inner: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode at position {error.start}") from None
    # Unlike `encode`, the batch form lets other threads run meanwhile.
    return inner.encode_batch_fast([text], add_special_tokens=False)[0].ids


def encode_marked(tokenizer: Tokenizer, text: str) -> list[int]:
    """For a text in which controls.py may have marked some spellings."""
    return _encode(tokenizer._dropping_marks if MARK in text else tokenizer._inner, text)


def warm_up(tokenizer: Tokenizer) -> None:
    _ = tokenizer._dropping_marks, tokenizer._longest_token


def added_tokens(tokenizer: Tokenizer) -> dict[int, tokenizers.AddedToken]:
    return tokenizer._added


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Which may be a part of a character."""
    piece = tokenizer._inner.id_to_token(token) or ""
    if (added := tokenizer._added.get(token)) and (added.special or tokenizer._is_byte_level):
        return piece.encode()
    if tokenizer._is_byte_level and _BYTE_OF.keys() >= set(piece):
        return bytes(map(_BYTE_OF.__getitem__, piece))
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("\u2581", " ").encode()


def token_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that is spelt so, if there is one."""
    if (number := tokenizer._inner.token_to_id(text)) is not None:
        return number
    return ids[0] if len(ids := tokenizer.encode(text)) == 1 else None


def certainly_exceeds(tokenizer: Tokenizer, characters: int, tokens: int) -> bool:
    """Whether a text is so long that it need not be encoded to know it has more tokens."""
    return characters > 16 * tokens and characters > tokenizer._longest_token * tokens


class Detokenizer:
    """Turns tokens into text as they arrive, and holds back a character until it is whole."""

    _settled: int  # tokens of the window whose text has been given
    _shown: str  # that text

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        shows: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """Decoders strip a text's first space, so each token is decoded after those before it.

        Special tokens give no text, unless `shows` wants their spelling.
        """
        self._tokenizer, self._shows = tokenizer, shows
        tails = (list(context[-size:]) for size in range(1, 9))  # the shortest of whole characters
        self._window = next((t for t in tails if "\ufffd" not in tokenizer.decode(t)), [])
        self._mark()

    def add(self, token: int) -> str:
        if self._settled == len(self._window) and (text := self._tokenizer._text_anywhere(token)):
            self._window, self._settled, self._shown = [token], 1, text
            return text
        if (added := self._tokenizer._added.get(token)) and added.special:
            return self.flush() + added.content if self._shows(added.content) else ""
        if self._tokenizer._inner.id_to_token(token) is None:  # a row that only pads the model
            return ""
        self._window.append(token)
        whole, held = self._decode(), len(self._window) - self._settled
        if self._tokenizer._tidies and whole.endswith((" ", " '")) and held < _MOST_HELD:
            return ""
        if not whole.endswith("\ufffd") or (held >= _MOST_HELD and not self._is_cut_short()):
            return self._release(whole)
        return self._release_all_but_last(whole) if held >= 2 * _MOST_HELD else ""

    def flush(self) -> str:
        return self._release(self._decode())

    def _is_cut_short(self) -> bool:
        """Whether the last U+FFFD stands for bytes that more could make a character."""
        last = b"".join(token_bytes(self._tokenizer, t) for t in self._window[-_LONGEST_CHARACTER:])
        return codecs.utf_8_decode(last, "replace", False)[1] < len(last)

    def _release(self, whole: str) -> str:
        if text := self._unshown(whole):
            del self._window[: self._settled]
            self._mark()
        return text

    def _release_all_but_last(self, whole: str) -> str:
        """For a run of tokens that each end within a character. The last stays unsettled."""
        text = self._unshown(whole)[:-1]
        del self._window[:-_LONGEST_CHARACTER]
        self._settled, self._shown = len(self._window) - 1, self._decode()[:-1]
        return text

    def _unshown(self, whole: str) -> str:
        if whole.startswith(self._shown):
            return whole[len(self._shown) :]
        # A character cut short has spoilt the byte tokens before it too.
        return self._tokenizer.decode(self._window[self._settled :], skip_special_tokens=True)

    def _mark(self) -> None:
        self._settled, self._shown = len(self._window), self._decode()

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=True)
