"""What a style of tool call provides."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.text.lark import Lark
from jaxinfer.text.tools.calls import Calls
from jaxinfer.text.tools.definitions import Tool
from jaxinfer.text.tools.reader import Reader, Reading


class Style:
    """A run of calls is `opener lead call (separator call)* closer`."""

    opener, lead, separator, closer = "<tool_call>", "", "\n<tool_call>", ""
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")  # which may be tokens of their own
    end = "</tool_call>"  # up to which a broken call is skipped, if it comes
    may_lead = False  # whether a reply may begin with a call that has no opener

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Reads what follows an opener."""
        raise NotImplementedError

    def rule(self, lark: Lark, tool: Tool) -> str:
        """Of one call."""
        raise NotImplementedError

    def leading(self, tools: Sequence[Tool]) -> str:
        """A regular expression for how a reply begins that begins with such a call."""
        raise NotImplementedError

    def unenforced(self, tool: Tool) -> set[str]:
        """The keywords of its schema that JSON's grammar would enforce, and `rule` does not."""
        return set()

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """Earlier calls or an example, for a template that cannot write them."""
        return (
            self.opener + self.lead + self.separator.join(map(self.call, functions)) + self.closer
        )

    def call(self, function: dict[str, Any]) -> str:
        raise NotImplementedError
