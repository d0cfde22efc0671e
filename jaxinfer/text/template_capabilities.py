"""What a chat template can express, found by rendering small conversations."""

import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.sandbox import Overrun
from jaxinfer.text.template import ChatTemplate

_SYSTEM = {"role": "system", "content": "PROBE-SYSTEM"}
_USER = {"role": "user", "content": "PROBE-USER"}
_REPLY = {"role": "assistant", "content": "PROBE-REPLY"}
_SHORT_ID = "PROBE0001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}
_TOOL = {"name": "probe", "description": "PROBE-TOOL", "parameters": _PARAMETERS}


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
    def shows_system(self) -> bool:
        return "PROBE-SYSTEM" in self._render([_SYSTEM, _USER])

    @cached_property
    def shows_later_system(self) -> bool:
        return self._render([_SYSTEM, _USER, _REPLY, _SYSTEM, _USER]).count("PROBE-SYSTEM") == 2

    @cached_property
    def trims_parts(self) -> bool:
        parts = [{"type": "text", "text": text} for text in ("PROBE-A ", " PROBE-B")]
        return "PROBE-APROBE-B" in self._render([_USER | {"content": parts}])

    @cached_property
    def shows_tools(self) -> bool:
        return "PROBE-TOOL" in self._render(
            [_USER], tools=[{"type": "function", "function": _TOOL}]
        )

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
        text = self._exchange(self.call_form) if self.call_form else ""
        return text.partition("PROBE-USER")[2].partition("PROBE-RESULT")[0]

    @cached_property
    def shows_results(self) -> bool:
        """A template that knows no calls may print any role, but its model never saw a tool's."""
        return self.call_form is not None and "PROBE-RESULT" in self._exchange(self.call_form)

    @cached_property
    def needs_short_ids(self) -> bool:
        return self.call_form is not None and not self._exchange(self.call_form, "call_" + 24 * "0")

    def _exchange(self, form: CallForm, id: str = _SHORT_ID) -> str:
        function = {"name": "probe", "arguments": {"key": "PROBE-VALUE"}}
        calls = [{"id": id, "type": "function", "function": function}]
        call = form.apply({"role": "assistant", "content": "", "tool_calls": calls})
        result = {"role": "tool", "content": "PROBE-RESULT", "tool_call_id": id}
        return self._render([_USER, call, result])

    def _render(self, messages: list[Any], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except Overrun:
            raise
        except RequestError:
            return ""
