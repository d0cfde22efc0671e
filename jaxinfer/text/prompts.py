"""From any form of prompt to token ids that the model can take."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle
from jaxinfer.config.schema import Model
from jaxinfer.errors import ConfigError, ContextLengthError, RequestError
from jaxinfer.text.template import ChatTemplate, Message
from jaxinfer.text.tokenizer import Tokenizer, certainly_exceeds, token_id

Prompt = str | Sequence[Message] | Sequence[int]


def is_conversation(prompt: Prompt, chat: bool) -> bool:
    return chat if isinstance(prompt, str) else isinstance(prompt[0], Mapping)


class PromptEncoder:
    def __init__(self, bundle: Bundle, settings: Model, vocabulary: int, max_context: int) -> None:
        self._info, self._vocabulary, self._max_context = bundle.info, vocabulary, max_context
        self.tokenizer = Tokenizer(bundle.tokenizer_json) if bundle.tokenizer_json else None
        self._template_source = bundle.chat_template
        self.bos_token_id = self._bos(settings.add_bos)
        if template_file := settings.chat_template:
            try:
                self._template_source = template_file.read_text("utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise ConfigError(f"cannot read model.chat_template: {error}") from None
            _ = self._template  # the user's own template must fail now, not at the first request

    def _bos(self, is_wanted: bool | None) -> int | None:
        """The token that is put before a text."""
        if not is_wanted or self._info.bos_token_id is not None:
            return None if is_wanted is False else self._info.bos_token_id
        spelling = self._info.special_tokens.get("bos_token")
        if not spelling or (bos := token_id(self.require_tokenizer(), spelling)) is None:
            raise ConfigError(f"model.add_bos is set, but {self._info.name} has no BOS token")
        return bos

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{self._info.name} has no tokenizer, so it takes only token ids")
        return self.tokenizer

    def require_chat(self) -> ChatTemplate:
        self.require_tokenizer()
        return self._template

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise RequestError(
                f"{self._info.name} has no chat template: "
                "set model.chat_template, or send bare text with chat=False (--no-chat)"
            )
        return ChatTemplate(self._template_source, self._info.special_tokens)

    def encode(self, prompt: Prompt, *, chat: bool, reply_tokens: int) -> list[int]:
        """The ids of a prompt that leaves room for `reply_tokens` in the context."""
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            raise RequestError("a prompt is a string, a list of messages or a list of token ids")
        if not isinstance(given, str) and not given:
            raise RequestError("the prompt is empty")
        closing = self._info.closing_token_id if isinstance(given, str) and not chat else None
        if is_conversation(given, chat):
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            given = self.require_chat().render(messages)
        ids = self._encode_text(given) if isinstance(given, str) else given
        if closing is not None and ids[-1:] != [closing]:
            ids = [*ids, closing]
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) + reply_tokens > self._max_context:
            raise self._too_long(f"{len(ids)} tokens")
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self._vocabulary:
                raise RequestError(f"{token!r:.60} is not a token id below {self._vocabulary}")
        return [int(token) for token in ids]

    def _encode_text(self, text: str) -> list[int]:
        tokenizer, bos = self.require_tokenizer(), self.bos_token_id
        if certainly_exceeds(tokenizer, text, self._max_context):
            raise self._too_long(f"{len(text)} characters")
        ids = tokenizer.encode(text)
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _too_long(self, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt has {size}, but engine.max_context allows {self._max_context} tokens "
            "for a prompt and its reply together"
        )
