"""The styles whose arguments are a JSON object."""

import re
from collections.abc import Sequence
from typing import Any

from jaxinfer.text.lark import Lark
from jaxinfer.text.tools.calls import Calls, read_json_arguments, read_json_calls
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.tools.values import dumped


class _Enclosed(Style):
    def around(self, name: str) -> tuple[str, str]:
        """The text before a call's arguments, and the text after them."""
        raise NotImplementedError

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f" {lark.arguments(tool)} ".join(map(lark.text, self.around(tool.name)))

    def call(self, function: dict[str, Any]) -> str:
        return dumped(function["arguments"]).join(self.around(function["name"]))


class TaggedJson(_Enclosed):
    """Qwen 2.5 and 3, and Hermes."""

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_json_calls(reader, calls)
        yield from reader.accept(self.end)

    def around(self, name: str) -> tuple[str, str]:
        return f'\n{{"name": {dumped(name)}, "arguments": ', "}\n</tool_call>"


class JsonList(TaggedJson):
    """Mistral 7B and Nemo, SmolLM2, and others with tags of their own."""

    lead, separator = "[", ", "

    def __init__(self, opener: str, end: str = "") -> None:
        self.opener, self.closer, self.end = opener, f"]{end}", end or self.end
        self.markers = (opener, end) if end else (opener,)

    def around(self, name: str) -> tuple[str, str]:
        return f'{{"name": {dumped(name)}, "arguments": ', "}"


class Llama(_Enclosed):
    """Bare JSON, which is a call only if it begins the answer and names a tool."""

    opener, separator, may_lead = "", "; ", True
    markers = ("<|python_tag|>",)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.accept("<|python_tag|>")
        yield from read_json_calls(reader, calls, only_known=True)

    def around(self, name: str) -> tuple[str, str]:
        return f'{{"name": {dumped(name)}, "parameters": ', "}"

    def leading(self, tools: Sequence[Tool]) -> str:
        return r"\s*(<\|python_tag\|>|(\[\s*)?\{)"


class Mistral(Style):
    opener = separator = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        if (yield from reader.peek()) in "[{":
            return (yield from read_json_calls(reader, calls))
        name, marker = yield from reader.until("[CALL_ID]", "[ARGS]")
        if marker == "[CALL_ID]":
            yield from reader.until("[ARGS]")
        yield from read_json_arguments(reader, calls, name)

    def rule(self, lark: Lark, tool: Tool) -> str:
        id = f"({lark.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" * self._has_ids
        return f"{lark.text(tool.name)} {id} {lark.text('[ARGS]')} {lark.arguments(tool)}"


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class _Section(_Enclosed):
    """Each call is between two markers, and all of them between two more."""

    separator = ""

    def __init__(self, *markers: str) -> None:
        self.markers = self.opener, self._begin, self._middle, self._end, self.closer = markers
        self.end = self.closer

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(self._begin)
        while True:
            yield from read_json_arguments(reader, calls, (yield from self._name(reader)))
            marker = yield from reader.pass_until(lambda _: None, self._begin, self.closer)
            if marker != self._begin:
                return

    def _name(self, reader: Reader) -> Reading[str]:
        return (yield from reader.until(self._middle))[0]


class DeepSeek(_Section):
    """R1 and V3 put the arguments in a code fence, and V3.1 does not."""

    def __init__(self, *, is_fenced: bool) -> None:
        words = ["calls begin", "call begin", "sep", "call end", "calls end"]
        super().__init__(*(_deepseek(f"tool {its}") for its in words))
        self._is_fenced, self.separator = is_fenced, "\n" * is_fenced

    def _name(self, reader: Reader) -> Reading[str]:
        name = yield from super()._name(reader)
        return (yield from reader.until("```json"))[0] if self._is_fenced else name

    def around(self, name: str) -> tuple[str, str]:
        if self._is_fenced:
            return f"{self._begin}function{self._middle}{name}\n```json\n", f"\n```{self._end}"
        return f"{self._begin}{name}{self._middle}", self._end


class Kimi(_Section):
    """A call is numbered, as in `functions.NAME:0`."""

    def __init__(self) -> None:
        words = "calls_section_begin call_begin call_argument_begin call_end calls_section_end"
        super().__init__(*(f"<|tool_{its}|>" for its in words.split()))

    def _name(self, reader: Reader) -> Reading[str]:
        return re.sub(r"^functions\.|:\d+$", "", (yield from super()._name(reader)).strip())

    def rule(self, lark: Lark, tool: Tool) -> str:
        named = f"{lark.text(f'{self._begin}functions.{tool.name}:')} /[0-9]{{1,4}}/"
        return f"{named} {lark.text(self._middle)} {lark.arguments(tool)} {lark.text(self._end)}"


class FunctionTag(_Enclosed):
    """Functionary 3.1."""

    opener = separator = "<function="
    end, markers = "</function>", ()

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_json_arguments(reader, calls, (yield from reader.until(">"))[0])
        yield from reader.accept(self.end)

    def around(self, name: str) -> tuple[str, str]:
        return f"{name}>", self.end


class Recipients(_Enclosed):
    """Functionary 3.2, whose prompt ends with the opener. Text is addressed to `all`."""

    opener = separator = ">>>"
    markers, may_lead = (), True

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        if (name := (yield from reader.until("\n"))[0]) == "all":
            return
        if not calls.find(name):
            raise Malformed
        yield from read_json_arguments(reader, calls, name)

    def around(self, name: str) -> tuple[str, str]:
        return f"{name}\n", ""

    def leading(self, tools: Sequence[Tool]) -> str:
        return r"({})\n".format("|".join(re.escape(tool.name) for tool in tools))


class Harmony(_Enclosed):
    """gpt-oss, as `HarmonySplitter` gives its calls. Each ends the model's turn."""

    opener = separator = "<|channel|>"
    markers, end = ("<|channel|>", "<|constrain|>", "<|message|>"), "<|call|>"

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("commentary to=functions.")
        header, _ = yield from reader.until("<|message|>")
        yield from read_json_arguments(reader, calls, header.partition(" ")[0])

    def around(self, name: str) -> tuple[str, str]:
        return f"commentary to=functions.{name} <|constrain|>json<|message|>", ""
