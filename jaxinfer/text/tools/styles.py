"""How each model family writes tool calls: reading them, and the grammar that enforces them."""

from jaxinfer.text.lark import Lark
from jaxinfer.text.tools import notation
from jaxinfer.text.tools.calls import Calls, TaggedArguments, read_json_arguments, read_json_call
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Reader, Reading


class Style:
    """A run of calls is `opener lead call (separator call)* closer`."""

    opener, lead, separator, closer = "<tool_call>", "", "\n<tool_call>", ""
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")  # which may be tokens of their own
    end = "</tool_call>"  # up to which a broken call is skipped, if it comes
    example = ""  # for a model whose template never mentions tools

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Reads what follows an opener."""
        raise NotImplementedError

    def rule(self, lark: Lark, tool: Tool) -> str:
        """Of one call."""
        raise NotImplementedError


def _json_call(lark: Lark, tool: Tool, before: str, key: str, after: str) -> str:
    head = lark.text(f'{before}{{"name": "{tool.name}", "{key}": ')
    return f"{head} {lark.json(tool.schema)} {lark.text('}' + after)}"


class TaggedJson(Style):
    """Qwen 2.5 and 3, and Hermes."""

    example = '<tool_call>\n{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}\n</tool_call>'

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_json_call(reader, calls)
        yield from reader.accept("</tool_call>")

    def rule(self, lark: Lark, tool: Tool) -> str:
        return _json_call(lark, tool, "\n", "arguments", "\n</tool_call>")


class QwenXml(Style):
    """Qwen3-Coder and Qwen 3.5."""

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("<function=")
        arguments = TaggedArguments(calls, (yield from reader.until(">"))[0])
        while (yield from reader.accept("<parameter=")):
            key, _ = yield from reader.until(">")
            yield from reader.accept_at_once("\n")
            yield from arguments.read(reader, key, "\n</parameter>", "</parameter>")
        yield from reader.expect("</function>", "</tool_call>")
        arguments.end()
        yield from reader.accept("</tool_call>")

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = lark.tagged(tool, "\n<parameter={}>\n", "\n</parameter>")
        ends = lark.text(f"\n<function={tool.name}>"), lark.text("\n</function>\n</tool_call>")
        return f" {arguments} ".join(ends)


class Glm(Style):
    markers = (*Style.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def __init__(self, gap: str) -> None:
        self._gap, self.separator = gap, f"{gap}<tool_call>"

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        name, marker = yield from reader.until("<arg_key>", "</tool_call>")
        arguments = TaggedArguments(calls, name)
        while marker == "<arg_key>":
            key, _ = yield from reader.until("</arg_key>")
            yield from reader.expect("<arg_value>")
            yield from arguments.read(reader, key, "</arg_value>")
            marker = yield from reader.expect("<arg_key>", "</tool_call>")
        arguments.end()

    def rule(self, lark: Lark, tool: Tool) -> str:
        gap = self._gap
        arguments = lark.tagged(
            tool, f"{gap}<arg_key>{{}}</arg_key>{gap}<arg_value>", "</arg_value>"
        )
        return f"{lark.text(tool.name)} {arguments} {lark.text(f'{gap}</tool_call>')}"


class Llama(Style):
    """Bare JSON, which is a call only if it begins the answer and names a tool."""

    opener, separator = "", "; "
    markers = ("<|python_tag|>",)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.accept("<|python_tag|>")
        yield from read_json_call(reader, calls, only_known=True)
        while (yield from reader.accept(";")) or (yield from reader.peek()) == "{":
            yield from read_json_call(reader, calls, only_known=True)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return _json_call(lark, tool, "", "parameters", "")


class Mistral(Style):
    opener = separator = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def __init__(self, *, has_ids: bool) -> None:
        self._has_ids = has_ids

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        name, marker = yield from reader.until("[CALL_ID]", "[ARGS]")
        if marker == "[CALL_ID]":
            yield from reader.until("[ARGS]")
        yield from read_json_arguments(reader, calls, name)

    def rule(self, lark: Lark, tool: Tool) -> str:
        id = f"({lark.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" * self._has_ids
        return f"{lark.text(tool.name)} {id} {lark.text('[ARGS]')} {lark.json(tool.schema)}"


class MistralList(Style):
    """Mistral 7B and Nemo."""

    opener, lead, separator, closer = "[TOOL_CALLS]", "[", ", ", "]"
    markers = ("[TOOL_CALLS]",)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("[")
        yield from read_json_call(reader, calls)
        while (yield from reader.expect(",", "]")) == ",":
            yield from read_json_call(reader, calls)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return _json_call(lark, tool, "", "arguments", "")


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeek(Style):
    """R1 and V3 put the arguments in a code fence, and V3.1 does not."""

    opener, separator, closer = _deepseek("tool calls begin"), "", _deepseek("tool calls end")
    _BEGIN, _SEP, _END = map(_deepseek, ["tool call begin", "tool sep", "tool call end"])
    markers = (opener, _BEGIN, _SEP, _END, closer)

    def __init__(self, *, is_fenced: bool) -> None:
        self._is_fenced, self.separator = is_fenced, "\n" * is_fenced
        head, tail = self._around("NAME")
        self.example = f'{self.opener}{head}{{"PARAMETER": "VALUE"}}{tail}{self.closer}'

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        marker = yield from reader.expect(self._BEGIN)
        while marker == self._BEGIN:
            name, _ = yield from reader.until(self._SEP)
            if self._is_fenced:
                name, _ = yield from reader.until("```json")
            yield from read_json_arguments(reader, calls, name)
            yield from reader.until(self._END)
            marker = yield from reader.expect(self._BEGIN, self.closer)

    def rule(self, lark: Lark, tool: Tool) -> str:
        return f" {lark.json(tool.schema)} ".join(map(lark.text, self._around(tool.name)))

    def _around(self, name: str) -> tuple[str, str]:
        if self._is_fenced:
            return f"{self._BEGIN}function{self._SEP}{name}\n```json\n", f"\n```{self._END}"
        return f"{self._BEGIN}{name}{self._SEP}", self._END


class Gemma(Style):
    opener = separator = "<|tool_call>"
    end = "<tool_call|>"
    markers = (opener, end, notation.QUOTE)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("call:")
        calls.begin((yield from reader.until("{"))[0].strip())
        yield from notation.pass_items(reader, calls.add, "{")
        calls.end()
        yield from reader.accept(self.end)

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = notation.Rules(lark, tool).arguments()
        return f"{lark.text(f'call:{tool.name}')} {arguments} {lark.text(self.end)}"


TAGGED_JSON = TaggedJson()


def style_of(sample: str) -> Style | None:
    """From a call as the chat template writes it."""
    signs = {
        "<function=": QwenXml(),
        "<arg_key>": Glm("\n" if "\n<arg_key>" in sample else ""),
        "<tool_call>": TAGGED_JSON,
        "[ARGS]": Mistral(has_ids="[CALL_ID]" in sample),
        "[TOOL_CALLS]": MistralList(),
        DeepSeek.opener: DeepSeek(is_fenced="```json" in sample),
        Gemma.opener: Gemma(),
        '"parameters": {': Llama(),
    }
    return next((style for sign, style in signs.items() if sign in sample), None)
