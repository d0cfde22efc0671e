"""What a chat template can express, found by rendering small conversations."""

import itertools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

from jaxinfer.config.schema import Effort
from jaxinfer.errors import RequestError
from jaxinfer.text.sandbox import Overrun
from jaxinfer.text.template import ChatTemplate

_SYSTEM = {"role": "system", "content": "PROBE-SYSTEM"}
_USER = {"role": "user", "content": "PROBE-USER"}
_REPLY = {"role": "assistant", "content": "PROBE-REPLY"}
_PICTURE, _TEXT = {"type": "image"}, {"type": "text", "text": "PROBE-USER"}
_SHORT_ID = "PROBE0001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
PROBE_TOOL = {"name": "probe", "description": "PROBE-TOOL", "parameters": _PARAMETERS}
PROBE_ARGUMENTS = {"key": "PROBE-VALUE"}
_TOOLS = [{"type": "function", "function": PROBE_TOOL}]
_RESULT = {"role": "tool", "content": "PROBE-RESULT", "tool_call_id": _SHORT_ID}
_EFFORTS = get_args(Effort)[1:]


@dataclass(frozen=True)
class CallForm:
    """How a message with tool calls must be given to the template."""

    no_content: str | None
    arguments_as_text: bool

    def apply(self, message: dict[str, Any]) -> dict[str, Any]:
        def written(function: dict[str, Any]) -> dict[str, Any]:
            text = json.dumps(function["arguments"], ensure_ascii=False)
            return function | {"arguments": text} if self.arguments_as_text else function

        calls = [call | {"function": written(call["function"])} for call in message["tool_calls"]]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


class TemplateCapabilities:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def needs_parts(self) -> bool:
        """SmolVLM's first template, and Idefics3's, show nothing of a content that is a string."""
        forms = _USER, _USER | {"content": [_TEXT]}
        as_text, as_parts = ("PROBE-USER" in self._render_as_given([its]) for its in forms)
        return as_parts and not as_text

    def as_taken(self, turns: Sequence[dict[str, Any]]) -> Sequence[dict[str, Any]]:
        """With each content in a form that the template shows."""
        return list(map(_in_parts, turns)) if self.needs_parts else turns

    @cached_property
    def shows_system(self) -> bool:
        return "PROBE-SYSTEM" in self._render([_SYSTEM, _USER])

    @cached_property
    def shows_later_system(self) -> bool:
        """In its place, and not moved to the start."""
        text = self._render([_SYSTEM, _USER, _REPLY, _SYSTEM, _USER])
        return all("PROBE-SYSTEM" in part for part in text.partition("PROBE-REPLY")[::2])

    @cached_property
    def loses_system_after_result(self) -> bool:
        """Mistral Nemo's puts it before the last message, if that is the user's."""
        return self.shows_results and "PROBE-SYSTEM" not in self._render(
            [_SYSTEM, _USER, self._call(self.call_form), _RESULT], tools=_TOOLS
        )

    @cached_property
    def needs_alternation(self) -> bool:
        return bool(self._render([_USER, _REPLY, _USER])) and not self._render([_USER, _USER])

    @cached_property
    def needs_reply_after_result(self) -> bool:
        """Before the user speaks again."""
        turns = [_USER, self._call(self.call_form), _RESULT, _USER]
        return self.shows_results and not self._render(turns, tools=_TOOLS)

    @cached_property
    def trims_parts(self) -> bool:
        parts = [{"type": "text", "text": text} for text in ("PROBE-A ", " PROBE-B")]
        return "PROBE-APROBE-B" in self._render([_USER | {"content": parts}])

    @cached_property
    def drops_space_before_picture(self) -> bool:
        """If that begins a turn, as in SmolVLM's."""
        head = self._render([_USER]).partition("PROBE-USER")[0]
        shown = self._render([_USER | {"content": [_PICTURE, _TEXT]}])
        return head.endswith(" ") and shown.startswith(head[:-1]) and not shown.startswith(head)

    @cached_property
    def puts_picture_first(self) -> bool:
        """In a turn of one text and one picture, as Mistral's do."""
        orders = [_PICTURE, _TEXT], [_TEXT, _PICTURE], [_TEXT]
        before, after, alone = (self._render([_USER | {"content": its}]) for its in orders)
        return before == after != alone

    @cached_property
    def tool_listing(self) -> str:
        """A prompt with a tool, if it shows that."""
        return text if "PROBE-TOOL" in (text := self._render([_USER], tools=_TOOLS)) else ""

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Each with a description and with parameters."""
        bare = [{"type": "function", "function": {"name": "probe"}}]
        return bool(self.tool_listing) and not self._render([_USER], tools=bare)

    @cached_property
    def call_form(self) -> CallForm | None:
        """None if the template does not show calls."""
        forms = (
            CallForm(empty, text) for text, empty in itertools.product([False, True], ["", None])
        )
        return next((form for form in forms if "PROBE-VALUE" in self._exchange(form)), None)

    @cached_property
    def sample_call(self) -> str:
        """What the template writes from the user's turn up to the end of a call."""
        id = "functions.probe:0" if self.names_calls_by_id else _SHORT_ID
        text = self._exchange(self.call_form, id) if self.call_form else ""
        return text.partition("PROBE-USER")[2].partition("PROBE-RESULT")[0]

    @cached_property
    def shows_results(self) -> bool:
        """A template that knows no tools may print any role, but its model never saw a tool's."""
        knows_tools = self.call_form or self.tool_listing
        return bool(knows_tools) and "PROBE-RESULT" in self._exchange(self.call_form)

    @cached_property
    def needs_short_ids(self) -> bool:
        return self.call_form is not None and not self._exchange(self.call_form, "call_" + 24 * "0")

    @cached_property
    def names_calls_by_id(self) -> bool:
        """Kimi K2's shows only a call's id, which is to say what function it calls."""
        return f"<|tool_call_begin|>{_SHORT_ID}" in self._exchange(self.call_form)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        turns = [_USER, self._call(self.call_form, count=2), _RESULT, _RESULT]
        return not self.call_form or self._render(turns, tools=_TOOLS).count("PROBE-VALUE") > 1

    @cached_property
    def refuses_text_beside_reasoning(self) -> bool:
        """In a turn with a call, as gpt-oss's does."""
        both = self._call(self.call_form) | {"content": "PROBE-REPLY", "thinking": "PROBE-THOUGHT"}
        return bool(self.call_form) and not self._render([_USER, both, _RESULT], tools=_TOOLS)

    def nearest_effort(self, effort: str, known: Collection[str] | None = None) -> str:
        """Of those that it takes, unless they are known. Between two, the higher."""
        rank = _EFFORTS.index(effort)
        nearest = sorted(_EFFORTS, key=lambda other: abs(_EFFORTS.index(other) - rank - 0.25))
        return next((other for other in nearest if other in (known or self._efforts)), effort)

    @cached_property
    def _efforts(self) -> list[str]:
        on = {"enable_thinking": True, "thinking": True}
        return [its for its in _EFFORTS if self._render([_USER], reasoning_effort=its, **on)]

    def _call(self, form: CallForm | None, id: str = _SHORT_ID, count: int = 1) -> dict[str, Any]:
        function = {"name": "probe", "arguments": PROBE_ARGUMENTS}
        calls = [{"id": id, "type": "function", "function": function}] * count
        return form.apply(_REPLY | {"content": "", "tool_calls": calls}) if form else _REPLY

    def _exchange(self, form: CallForm | None, id: str = _SHORT_ID) -> str:
        turns = [_USER, self._call(form, id), _RESULT | {"tool_call_id": id}]
        return self._render(turns, tools=_TOOLS)

    def _render(self, messages: list[Any], **variables: Any) -> str:
        return self._render_as_given(self.as_taken(messages), **variables)

    def _render_as_given(self, messages: Sequence[Any], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except Overrun:
            raise
        except RequestError:
            return ""


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    text = turn["content"]
    return turn | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else turn
