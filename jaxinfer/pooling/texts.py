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
        prompt, most = self._prompt(prompt_name), _MOST_CHARACTERS * self.longest
        parts = [[text] if isinstance(text, str) else [*text] for text in texts]
        for index, own in enumerate(parts):
            if not truncate and (size := sum(map(len, own))) > most:
                raise self._too_long(index, f"{size} characters")
            own[:] = [_checked(part[:most], index) for part in own]
        if self._template:
            return [
                self._in_template(index, own, prompt, truncate) for index, own in enumerate(parts)
            ]

        given = [(prompt + first, *rest) if rest else prompt + first for first, *rest in parts]
        encodings = (self._cutting if truncate else self._whole).encode_batch_fast(given)
        skipped = 0 if self._pooling.pools_prompt or not prompt else self._length_of(prompt)
        encoded = [
            Text(its.ids, its.type_ids if own[1:] and self._pooling.marks_segments else (), skipped)
            for its, own in zip(encodings, parts, strict=True)
        ]
        return [self.check(index, text) for index, text in enumerate(encoded)]

    def check(self, index: int, text: Text) -> Text:
        if not text.ids:
            raise RequestError(f"text {index} has no tokens")
        if len(text.ids) > self.longest:
            raise self._too_long(index, f"{len(text.ids)} tokens")
        return text

    def start_of(self, text: str, tokens: int) -> str:
        """As much of it as so many tokens spell."""
        offsets = self._whole.encode(
            text[: _MOST_CHARACTERS * tokens], add_special_tokens=False
        ).offsets
        return text[: offsets[tokens][0]] if offsets[tokens:] else text[: _MOST_CHARACTERS * tokens]

    def _in_template(self, index: int, parts: list[str], prompt: str, truncate: bool) -> Text:
        """The template's own ending stays, and the last part is what is cut."""
        assert self._template and self._pooling.template_variables
        roles = ["query", "document"] if parts[1:] else ["user"]
        turns = [("system", prompt)] * bool(prompt) + [
            *zip(roles, self._defuse(parts), strict=True)
        ]
        messages = [{"role": role, "content": content} for role, content in turns]
        while True:
            text = self._template.render(messages, **json.loads(self._pooling.template_variables))
            ids, last = (
                self._whole.encode(text, add_special_tokens=False).ids,
                messages[-1]["content"],
            )
            if not (truncate and last and (excess := len(ids) - self.longest) > 0):
                return self.check(index, Text(ids))
            own = len(self._whole.encode(last, add_special_tokens=False))
            messages[-1]["content"] = self.start_of(last, max(0, own - excess))[: len(last) - 1]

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

    @cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        """Of a pair, it cuts the longer text first."""
        (tokenizer := self._tokenizer()).enable_truncation(self.longest)
        return tokenizer

    def _too_long(self, index: int, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"text {index} has {size}, but {self._bundle.info.name} takes at most {self.longest} "
            "tokens: shorten it, ask for truncate, or set pooling.truncate"
        )


def _checked(text: str, index: int) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"text {index} is not valid Unicode at position {error.start}") from None
    return text
