"""An encoder-decoder's prompt is its source. The decoder begins with tokens of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Options
from jaxinfer.config.schema import Model
from jaxinfer.engine.encoder_inputs import SourceInputs
from jaxinfer.engine.request import Request
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.frontend.prompts import EncodedPrompt, Prompt, PromptEncoder
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.text.messages import read_messages
from jaxinfer.text.tools.definitions import Tool

if TYPE_CHECKING:
    from jaxinfer.models.encoder_decoder import EncoderDecoder


class SourceEncoder(PromptEncoder):
    _cut_side = "right"  # as in transformers: an article's lead and T5's task come first

    def __init__(
        self, bundle: Bundle, settings: Model, model: EncoderDecoder, max_context: int
    ) -> None:
        super().__init__(bundle, settings, model.vocabulary, max_context)
        self._model = model

    def encode(self, prompt: Prompt, options: Options, tools: Sequence[Tool] = ()) -> EncodedPrompt:
        if options.prompt_logprobs is not None:
            raise RequestError(f"{self._info.name} does not predict its prompt, so has no logprobs")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            turns, attachments = read_messages(prompt)
            if attachments or [turn["role"] for turn in turns] != ["user"]:
                raise RequestError(f"{self._info.name} takes one text, and no conversation")
            prompt = turns[0]["content"]
        return EncodedPrompt(self._encode_plain(prompt, options), starts_turn=True)

    def _room(self, options: Options) -> int:
        """A source takes whole pages, and a reply can be no longer than the decoder's positions."""
        opening = len(self._info.generation.opening_token_ids or [0])
        beside = max(
            super()._room(options) - opening, self._max_context - self._model.longest_target
        )
        return max(1, min(self._model.longest_source, beside - beside % PAGE_TOKENS))

    def longest_request(self, prompt: EncodedPrompt, reply_tokens: int) -> Request:
        self.check_length(ids := prompt.ids, reply_tokens)
        if len(ids) > (most := self._model.longest_source):
            raise ContextLengthError(
                f"the prompt has {len(ids)} tokens, but {self._info.name} reads at most {most}: "
                "shorten it, or ask for truncate_prompt_tokens",
                len(ids),
                most,
            )
        encoder_inputs = SourceInputs(np.array(ids, np.int32), ids)
        opening = self._ids(self._info.generation.opening_token_ids or [0])
        context = min(self._model.longest_target, self._max_context - len(encoder_inputs.lead))
        if len(opening) + reply_tokens > context:
            raise self._too_long(
                f"{len(ids)} tokens, which take {len(encoder_inputs.lead)} in whole pages",
                len(ids),
                len(ids) - 1,
            )
        return Request(opening, context - len(opening), encoder_inputs=encoder_inputs)
