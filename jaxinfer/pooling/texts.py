"""From texts and pairs of them to tokens, as sentence-transformers has them."""

import json
from collections.abc import Sequence
from functools import cached_property

import tokenizers
from tokenizers import normalizers

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.errors import ContextLengthError, ModelError, RequestError
from jaxinfer.layers.pooling import Pooling
from jaxinfer.runtime.encoders.pooling import Text
from jaxinfer.text.controls import Defuser, dropping_marks, is_markup
from jaxinfer.text.template import ChatTemplate

Given = str | tuple[str, str]

_AT_ONCE = 32  # texts that are tokenized
_MOST_CHARACTERS = 256  # for each token of the context. No more of a text are looked at


class TextEncoder:
    def __init__(self, bundle: Bundle, pooling: Pooling, longest: int) -> None:
        if bundle.tokenizer_json is None:
            raise ModelError(f"{bundle.info.name} has no tokenizer")
        self._bundle, self._pooling, self.longest = bundle, pooling, longest
        self._whole, self._template = self._tokenizer(), None
        if pooling.template_variables and bundle.chat_template:
            self._template = ChatTemplate(bundle.chat_template, bundle.info.special_tokens)
            added = self._whole.get_added_tokens_decoder().values()
            self._defuse = Defuser([t.content for t in added if t.special or is_markup(t.content)])
            self._whole = dropping_marks(self._whole)

    def encode(
        self, texts: Sequence[Given], prompt_name: str | None, *, truncate: bool
    ) -> list[Text]:
        """A few at a time, so that a mistake ends it early and other requests get their turn."""
        prompt, encoded = self._prompt(prompt_name), list[Text]()
        skipped = 0 if self._pooling.pools_prompt or not prompt else self._length_of(prompt)
        known: dict[str, list[int]] = {}  # such as the query of all documents
        for start in range(0, len(texts), _AT_ONCE):
            group = enumerate(texts[start : start + _AT_ONCE], start)
            parts = {index: self._parts(index, text, truncate) for index, text in group}
            if self._template:
                encoded += [self._in_template(*its, prompt, truncate) for its in parts.items()]
                continue
            parts = {index: [prompt + first, *rest] for index, (first, *rest) in parts.items()}
            known = self._tokenized([part for own in parts.values() for part in own], known)
            for index, own in parts.items():
                ids, segments = self._framed(index, [known[part] for part in own], truncate)
                encoded.append(self._checked(index, Text(ids, segments, skipped)))
        return encoded

    def _parts(self, index: int, text: Given, truncate: bool) -> list[str]:
        parts, most = [text] if isinstance(text, str) else text, _MOST_CHARACTERS * self.longest
        if not truncate and (size := sum(map(len, parts))) > most:
            raise self._too_long(index, f"{size} characters")
        return [_as_unicode(part[:most], f"text {index}") for part in parts]

    def _tokenized(self, parts: list[str], known: dict[str, list[int]]) -> dict[str, list[int]]:
        """A batch would wait for the library's threads, which a large request may be using."""
        new, whole = [part for part in dict.fromkeys(parts) if part not in known], self._whole
        if new[2:]:
            encodings = whole.encode_batch_fast(new, add_special_tokens=False)
        else:
            encodings = [whole.encode(part, add_special_tokens=False) for part in new]
        known = known | {part: its.ids for part, its in zip(new, encodings, strict=True)}
        return {part: known[part] for part in parts}

    def _framed(self, index: int, parts: list[list[int]], truncate: bool) -> tuple[list[int], ...]:
        """Ids and segments. The library's own truncation takes the product of a pair's lengths."""
        frame, sizes = self._frames[len(parts) - 1], [len(part) for part in parts]
        added = sum(part is None for part, _, _ in frame)
        if added + sum(sizes) > self.longest:
            if not truncate:
                raise self._too_long(index, f"{added + sum(sizes)} tokens")
            sizes = _longest_first(sizes, max(0, self.longest - added))
        ids, segments = list[int](), list[int]()
        for part, special, segment in frame:
            ids += (own := [special] if part is None else parts[part][: sizes[part]])
            segments += [segment] * len(own) * bool(parts[1:] and self._pooling.marks_segments)
        return ids, segments

    @cached_property
    def _frames(self) -> list[list[tuple[int | None, int, int]]]:
        """Of a text and of a pair: each part's number or a special id, and its segment."""
        frames = []
        for sample in (self._whole.encode("a"), self._whole.encode("a", "b")):
            places = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
            merged = {n if its[0] is None else -1 - its[0]: its for n, its in enumerate(places)}
            frames.append([*merged.values()])
        return frames

    def _checked(self, index: int, text: Text) -> Text:
        if not text.ids:
            raise RequestError(f"text {index} has no tokens")
        if len(text.ids) > self.longest:
            raise self._too_long(index, f"{len(text.ids)} tokens")
        return text

    def start_of(self, text: str, tokens: int) -> str:
        """As much of it as so many tokens spell."""
        text = _as_unicode(text[: _MOST_CHARACTERS * tokens], "a text")
        offsets = self._whole.encode(text, add_special_tokens=False).offsets
        return text[: offsets[tokens][0]] if offsets[tokens:] else text

    def _in_template(self, index: int, parts: list[str], prompt: str, truncate: bool) -> Text:
        """The template's own ending stays, and the longer part is cut first."""
        assert self._template and self._pooling.template_variables
        roles, whole = ["query", "document"] if parts[1:] else ["user"], self._whole
        parts = self._defuse(parts)
        while True:
            turns = [("system", prompt)] * bool(prompt) + [*zip(roles, parts, strict=True)]
            messages = [{"role": role, "content": content} for role, content in turns]
            text = self._template.render(messages, **json.loads(self._pooling.template_variables))
            ids = whole.encode(text, add_special_tokens=False).ids
            if not (truncate and any(parts) and (excess := len(ids) - self.longest) > 0):
                return self._checked(index, Text(ids))
            sizes = [len(whole.encode(part, add_special_tokens=False)) for part in parts]
            kept = _longest_first(sizes, max(0, sum(sizes) - excess))
            parts = [
                self.start_of(part, n)[: len(part) - 1] if n < size or not size else part
                for part, n, size in zip(parts, kept, sizes, strict=True)
            ]

    def _prompt(self, name: str | None) -> str:
        known = {"query": "", "document": ""} | dict(self._pooling.prompts)
        if (name := name or self._pooling.default_prompt) is None:
            return ""
        if name not in known:
            raise RequestError(f"prompt_name must be one of {', '.join(known)}, not {name!r:.60}")
        return known[name]

    def _length_of(self, prompt: str) -> int:
        encoding = self._whole.encode(prompt)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._bundle.tokenizer_json or "")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self._pooling.lowers_case:
            steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        return tokenizer

    def _too_long(self, index: int, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"text {index} has {size}, but {self._bundle.info.name} takes at most {self.longest} "
            "tokens: shorten it, ask for truncate, or set pooling.truncate"
        )


def _longest_first(sizes: list[int], room: int) -> list[int]:
    """What is kept of one or two texts that do not fit, as in the tokenizers library."""
    if not sizes[1:]:
        return [room]
    shorter = min(*sizes, room // 2)
    return [room - shorter, shorter] if sizes[0] > sizes[1] else [shorter, room - shorter]


def _as_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode at position {error.start}") from None
    return text
