"""The styles that write each argument in a form of their own."""

from typing import Any

from jaxinfer.text.lark import Lark
from jaxinfer.text.tools import notation, strictness
from jaxinfer.text.tools.calls import Calls, TaggedArguments
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Malformed, Reader, Reading
from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.tools.values import dumped, pass_value, read_key


class _Tagged(Style):
    def unenforced(self, tool: Tool) -> set[str]:
        return strictness.of_keys(tool) | strictness.of_bare_strings(tool)


class QwenXml(_Tagged):
    """Qwen3-Coder and Qwen 3.5. A model may leave out the last value's closer."""

    _CLOSERS = {
        **dict.fromkeys(
            ["\n</parameter>", "</parameter>"], ("<parameter=", "</function>", "</tool_call>")
        ),
        "\n</function>": ("</tool_call>",),
    }

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("<function=")
        while True:
            arguments, closer = TaggedArguments(calls, (yield from reader.until(">"))[0]), ""
            while (yield from reader.accept("<parameter=")):
                key, _ = yield from reader.until(">")
                yield from reader.accept_at_once("\n")
                closer = yield from arguments.read(reader, key, self._CLOSERS)
            if closer != "\n</function>":
                yield from reader.expect("</function>", self.end)
            calls.end()
            if (yield from reader.accept("<function=", self.end)) != "<function=":
                return

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = lark.tagged(tool, "\n<parameter={}>\n", "\n</parameter>")
        ends = lark.text(f"\n<function={tool.name}>"), lark.text("\n</function>\n</tool_call>")
        return f" {arguments} ".join(ends)


class Glm(_Tagged):
    markers = (*Style.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    _CLOSERS = {"</arg_value>": ("<arg_key>", "</tool_call>")}

    def __init__(self, gap: str) -> None:
        self._gap, self.separator = gap, f"{gap}<tool_call>"

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        name, marker = yield from reader.until("<arg_key>", self.end)
        arguments = TaggedArguments(calls, name)
        while marker == "<arg_key>":
            key, _ = yield from reader.until("</arg_key>")
            yield from reader.expect("<arg_value>")
            yield from arguments.read(reader, key, self._CLOSERS)
            marker = yield from reader.expect("<arg_key>", self.end)
        calls.end()

    def rule(self, lark: Lark, tool: Tool) -> str:
        gap = self._gap
        arguments = lark.tagged(
            tool, f"{gap}<arg_key>{{}}</arg_key>{gap}<arg_value>", "</arg_value>"
        )
        return f"{lark.text(tool.name)} {arguments} {lark.text(f'{gap}</tool_call>')}"


class MiniMax(_Tagged):
    markers = opener, end = "<minimax:tool_call>", "</minimax:tool_call>"
    separator, closer = "", f"\n{end}"
    _CLOSERS = {"</parameter>": ("<parameter ", "</invoke>")}

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect('<invoke name="')
        while True:
            arguments = TaggedArguments(calls, (yield from reader.until('">'))[0])
            while (yield from reader.expect('<parameter name="', "</invoke>")) != "</invoke>":
                key, _ = yield from reader.until('">')
                yield from arguments.read(reader, key, self._CLOSERS)
            calls.end()
            if (yield from reader.accept('<invoke name="', self.end)) != '<invoke name="':
                return

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = lark.tagged(tool, '\n<parameter name="{}">', "</parameter>")
        ends = lark.text(f'\n<invoke name="{tool.name}">'), lark.text("\n</invoke>")
        return f" {arguments} ".join(ends)


class MiniCpm(_Tagged):
    opener, separator, end = "<function", "\n<function", "</function>"
    markers = (opener, end, "<param", "</param>")

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect('name="')
        arguments = TaggedArguments(calls, (yield from reader.until('">'))[0])
        while (yield from reader.expect('<param name="', self.end)) != self.end:
            key, _ = yield from reader.until('">')
            closer = (
                "]]></param>" if (yield from reader.accept_at_once("<![CDATA[")) else "</param>"
            )
            yield from arguments.read(reader, key, {closer: ['<param name="', self.end]})
        calls.end()

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = lark.tagged(tool, '<param name="{}">', "</param>")
        return f" {arguments} ".join(map(lark.text, [f' name="{tool.name}">', self.end]))


class Pythonic(Style):
    """LFM2, which writes a list of calls with keywords."""

    opener, lead, separator, end = "<|tool_call_start|>", "[", ", ", "<|tool_call_end|>"
    closer, markers = f"]{end}", (opener, end)
    booleans = '("True" | "False")'

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.accept("[")
        while (yield from reader.peek()) not in "]<":
            name, marker = yield from reader.until("(", self.end)
            if marker == self.end:
                raise Malformed
            (out := calls.begin(name.strip())).open("{")
            while not (yield from reader.accept(")")):
                out.key((yield from read_key(reader, "=")))
                yield from pass_value(reader, out)
                yield from reader.accept(",")
            calls.end()
            yield from reader.accept(",")
        yield from reader.accept("]")
        yield from reader.accept(self.end)

    def rule(self, lark: Lark, tool: Tool) -> str:
        def value(schema: dict[str, Any]) -> str:
            if schema.get("type") == "boolean" and not schema.keys() & {"const", "enum"}:
                return self.booleans
            return lark.json(schema, is_strict=tool.is_strict)

        def keyword(name: str) -> str:
            return lark.text(f"{name if name.isidentifier() else dumped(name)}=")

        members = {name: f"{keyword(name)} {value(its)}" for name, its in tool.parameters.items()}
        listed = lark.members(members, {"required": tool.required}, ", ")
        return f'{lark.text(f"{tool.name}(")} {listed} ")"'

    def unenforced(self, tool: Tool) -> set[str]:
        return strictness.of_keys(tool)

    def call(self, function: dict[str, Any]) -> str:
        given = function["arguments"].items()
        listed = (f"{key}={dumped(x) if isinstance(x, str) else x}" for key, x in given)
        return f"{function['name']}({', '.join(listed)})"


class Olmo(Pythonic):
    """OLMo 3, which writes a call on each line, with JSON for its values."""

    opener, lead, separator, end = "<function_calls>", "", "\n", "</function_calls>"
    closer, markers, booleans = end, (opener, end), '("true" | "false")'


class Gemma(Style):
    opener = separator = "<|tool_call>"
    end = notation.END
    markers = (opener, end, notation.QUOTE)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect("call:")
        while True:
            out = calls.begin((yield from reader.until("{"))[0].strip())
            yield from notation.pass_items(reader, out, "{")
            calls.end()
            yield from reader.accept(",")
            if (yield from reader.accept("call:", self.end)) != "call:":
                return

    def rule(self, lark: Lark, tool: Tool) -> str:
        arguments = notation.Rules(lark, tool).arguments()
        return f"{lark.text(f'call:{tool.name}')} {arguments} {lark.text(self.end)}"

    def unenforced(self, tool: Tool) -> set[str]:
        return strictness.of_notation(tool)
