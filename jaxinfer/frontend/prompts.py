"""From any form of prompt to token ids that the model can take."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Options
from jaxinfer.config.schema import Model
from jaxinfer.engine.adapters import Adapter, Slots
from jaxinfer.engine.encoder_inputs import TEXT, EncoderInputs, FrameInputs
from jaxinfer.engine.request import Request
from jaxinfer.errors import ConfigError, ContextLengthError, MediaError, RequestError
from jaxinfer.frontend.truncation import Side, Truncation
from jaxinfer.multimodal.placeholders import Placeholders
from jaxinfer.text import harmony
from jaxinfer.text.chat import ChatFormat
from jaxinfer.text.infill import Gap, InfillFormat
from jaxinfer.text.messages import Attachment, Message, read_messages
from jaxinfer.text.reasoning import KNOWN_TAGS, State, Tags
from jaxinfer.text.template import ChatTemplate
from jaxinfer.text.tokenizer import Tokenizer, certainly_exceeds, encode_marked, token_id
from jaxinfer.text.tools.definitions import Tool

if TYPE_CHECKING:
    from jaxinfer.multimodal.media_loader import MediaLoader

OWN_ADAPTERS = {
    "vision": "vision",
    "audio": "speech",
}  # by modality; the first match is used

_USUAL_REPLY = 256  # tokens that a prompt is cut to leave, if no max_tokens is given

Prompt = str | Sequence[Message] | Sequence[int] | Gap


class EncodedPrompt(NamedTuple):
    """What the chat template and the tokenizer make of a prompt."""

    ids: list[int]
    starts_turn: bool = False  # otherwise the reply continues a text
    reasoning: State | None = None  # where the reply begins, if its reasoning is to be split off
    encoder_inputs: EncoderInputs = TEXT
    adapter: str | None = None  # the model's own, for its images or audio
    ends: frozenset[int] = frozenset()  # the tokens that end a reply to it, besides the usual ones

    def adapter_for(self, asked: str | None, slots: Slots) -> Adapter | None:
        """A request's choice replaces the model's own."""
        if (name := self.adapter if asked is None else asked) is None:
            return None
        (adapter := slots.get(name)).check_serves(
            {frame.modality for frame in self.encoder_inputs.frames}
        )
        return adapter


class PromptEncoder:
    _cut_side: Side = "left"  # unless a request says otherwise

    def __init__(
        self,
        bundle: Bundle,
        settings: Model,
        vocabulary: int,
        max_context: int,
        media_loader: MediaLoader | None = None,
        adapted: Collection[str] = (),
    ) -> None:
        self._info, self._vocabulary, self._max_context = bundle.info, vocabulary, max_context
        self.tokenizer = Tokenizer(bundle.tokenizer_json) if bundle.tokenizer_json else None
        self.template_source, self._given_tags = bundle.chat_template, settings.reasoning_tags
        self._placeholders = (
            Placeholders(media_loader, self.tokenizer) if media_loader and self.tokenizer else None
        )
        self._adapted = adapted
        self.bos_token_id = self._bos(settings.add_bos)
        if template_file := settings.chat_template:
            try:
                self.template_source = template_file.read_text("utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise ConfigError(f"cannot read model.chat_template: {error}") from None
            _ = self.chat  # the user's own template must fail now, not at the first request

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

    @property
    def media(self) -> Collection[str]:
        """The kinds of attachment that it takes."""
        return self._placeholders.kinds if self._placeholders else ()

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The tokens with which a template may end a turn."""
        spelling = self._info.special_tokens.get("eos_token")
        named = token_id(self.tokenizer, spelling) if self.tokenizer and spelling else None
        return frozenset(
            [*self._info.generation.eos_token_ids, *([] if named is None else [named])]
        )

    @cached_property
    def tags(self) -> Tags | None:
        """Of the model's reasoning, if it reasons."""
        if self._given_tags:
            return None if self._given_tags == "none" else Tags(*self._given_tags)
        source = self.template_source or ""
        return next(
            (tags for tags in (harmony.TAGS, *KNOWN_TAGS) if any(tag in source for tag in tags)),
            None,
        )

    @cached_property
    def chat(self) -> ChatFormat:
        tokenizer = self.require_tokenizer()
        if self.template_source is None:
            raise RequestError(
                f"{self._info.name} has no chat template: "
                "set model.chat_template, or send bare text with chat=False (--no-chat)"
            )
        template = ChatTemplate(self.template_source, self._info.special_tokens)
        return ChatFormat(template, tokenizer, self.tags)

    def encode(self, prompt: Prompt, options: Options, tools: Sequence[Tool] = ()) -> EncodedPrompt:
        """It may be too long for the context, though not by so much that encoding is slow."""
        if isinstance(prompt, Gap):
            return self._encode_gap(prompt, options)
        given: Any = prompt
        if isinstance(given, str) and options.chat:
            given = [{"role": "user", "content": given}]
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return self._encode_conversation(given, options, tools)
        return EncodedPrompt(self._encode_plain(given, options))

    @cached_property
    def _infill(self) -> InfillFormat:
        return InfillFormat(self.require_tokenizer(), self._info.name)

    def _encode_gap(self, gap: Gap, options: Options) -> EncodedPrompt:
        self.check_size(gap.text)
        room = self._max_context - min(options.max_tokens or _USUAL_REPLY, self._max_context // 2)
        ids = self._ids(self._with_one_bos(self._infill.encode(gap, room - 1)))
        if (cut := self._truncation(options)) and len(ids) > cut.tokens:
            raise RequestError("truncate_prompt_tokens cannot cut a prompt that has a suffix")
        return EncodedPrompt(ids, ends=self._infill.ends)

    def _encode_plain(self, prompt: Any, options: Options) -> list[int]:
        given = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # any library's array
        if not isinstance(given, str | list | tuple):
            raise RequestError("a prompt is a string, a list of messages or a list of token ids")
        for name in ("tools", "continue_final_message", "chat_template_kwargs"):
            if getattr(options, name):
                raise RequestError(f"{name} needs a conversation, not bare text or token ids")
        cut = self._truncation(options)
        ids = self._encode_bare(given, cut) if isinstance(given, str) else given
        return self._ids(self._cut_ids(ids, cut) if cut else ids)

    def _truncation(self, options: Options) -> Truncation | None:
        if (tokens := options.truncate_prompt_tokens) is None:
            return None
        # One more than fits is refused as any more would be, and bounds the work.
        most = self._room(options) if tokens == -1 else min(tokens, self._max_context + 1)
        return Truncation(most, options.truncation_side or self._cut_side)

    def _room(self, options: Options) -> int:
        """The tokens of a prompt beside its reply. One that could not fit gets half the context."""
        reply, context = options.max_tokens, self._max_context
        if reply is None:
            reply = min(_USUAL_REPLY, context // 2)
        return context - (reply if reply < context else context // 2)

    def _cut_ids(self, ids: Sequence[int], cut: Truncation) -> list[int]:
        return cut.of_ids(ids, self.bos_token_id, self._info.closing_token_id)

    def longest_request(self, prompt: EncodedPrompt, reply_tokens: int) -> Request:
        """With all the room that the context leaves, which must be at least `reply_tokens`."""
        self.check_length(ids := prompt.ids, reply_tokens)
        return Request(ids, self._max_context - len(ids), encoder_inputs=prompt.encoder_inputs)

    def check_length(self, ids: Sequence[int], reply_tokens: int) -> None:
        if not ids:
            raise RequestError("the prompt is empty")
        if len(ids) + reply_tokens > self._max_context:
            raise self._too_long(f"{len(ids)} tokens", len(ids), self._max_context - reply_tokens)

    def check_size(self, text: str) -> None:
        if certainly_exceeds(self.require_tokenizer(), len(text), self._max_context):
            raise self._too_long(f"{len(text)} characters")

    def _encode_conversation(
        self, messages: Any, options: Options, tools: Sequence[Tool]
    ) -> EncodedPrompt:
        if len(messages) > self._max_context:
            raise self._too_long(f"{len(messages)} messages")
        turns, attachments = read_messages(messages)
        if (cut := self._truncation(options)) and not attachments:
            text = self.chat.render(turns, tools, options)
            whole = self._encode_rendered(cut.of_text(text, self.require_tokenizer()))
            ids, encoder_inputs = self._ids(self._cut_ids(whole, cut)), TEXT
            if cut.side == "right" and len(ids) < len(whole):  # the reply no longer begins a turn
                return EncodedPrompt(ids)
        else:
            self.check_size("".join(turn["content"] for turn in turns))
            self.check_size(text := self.chat.render(turns, tools, options))
            ids, encoder_inputs = self._encode_with(text, attachments, options)
            if cut and len(ids) > cut.tokens:
                raise RequestError("truncate_prompt_tokens cannot cut a prompt that has media")
        modalities = {frame.modality for frame in encoder_inputs.frames}.intersection(self._adapted)
        adapter = next(
            (name for modality, name in OWN_ADAPTERS.items() if modality in modalities), None
        )
        if options.continue_final_message:
            begun, tags = turns[-1]["content"], self.tags
            is_open = tags and begun.lstrip().startswith(tags.opening) and tags.closing not in begun
            return EncodedPrompt(
                ids, False, "reasoning" if is_open else None, encoder_inputs, adapter
            )
        return EncodedPrompt(
            ids, True, self.tags and self.tags.state_after(text), encoder_inputs, adapter
        )

    def _encode_with(
        self, text: str, attachments: Sequence[Attachment], options: Options
    ) -> tuple[list[int], EncoderInputs]:
        if not attachments:
            return self._ids(self._encode_rendered(text)), TEXT
        for attachment in attachments:
            if attachment.kind not in self.media:
                message = (
                    f"a part of {attachment.where} is not text, and {self._lack(attachment.kind)}"
                )
                raise MediaError(message, "vision_disabled")
        assert self._placeholders
        numbered = bool(options.chat_template_kwargs.get("add_vision_id"))
        spelt = self._placeholders.insert(text, attachments, options.cache_salt, numbered=numbered)
        ids = self._ids(self._encode_rendered(spelt.text))
        ids, inputs = self._placeholders.expand(ids, spelt)
        return ids, FrameInputs(inputs) if inputs else TEXT

    def _encode_rendered(self, text: str) -> list[int]:
        return self._with_one_bos(encode_marked(self.require_tokenizer(), text))

    def _lack(self, kind: str) -> str:
        modality = "audio" if kind == "audio" else "vision"
        if not (self._info.vision or self._info.audio):
            return "this model reads only text"
        is_on = kind == "video" and "image" in self.media
        has_tower = getattr(self._info, modality)
        return (
            f"model.{modality} is off" if has_tower and not is_on else f"this model takes no {kind}"
        )

    def _encode_bare(self, text: str, cut: Truncation | None) -> list[int]:
        if cut:
            text = cut.of_text(text, self.require_tokenizer())
        else:
            self.check_size(text)
        ids, closing = self.require_tokenizer().encode(text), self._info.closing_token_id
        return self._with_one_bos(
            ids if closing is None or ids[-1:] == [closing] else [*ids, closing]
        )

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        bos = self.bos_token_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _ids(self, ids: Sequence[Any]) -> list[int]:
        if len(ids) > 16 * self._max_context:
            raise self._too_long(f"{len(ids)} tokens", len(ids))
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self._vocabulary:
                raise RequestError(f"{token!r:.60} is not a token id below {self._vocabulary}")
        return [int(token) for token in ids]

    def _too_long(self, size: str, tokens: int = 0, limit: int | None = None) -> ContextLengthError:
        return ContextLengthError(
            f"the prompt has {size}, but engine.max_context allows {self._max_context} tokens "
            "for a prompt and its reply together",
            tokens,
            self._max_context if limit is None else limit,
        )
