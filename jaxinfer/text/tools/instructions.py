"""What a model is told about tools, if its chat template says nothing of them.

Small models are sensitive to this wording. `make bench-tools` scores it.
"""

from collections.abc import Iterable
from typing import Any

from jaxinfer.text.tools.styles.base import Style
from jaxinfer.text.tools.values import dumped

NO_CALLS = "\n\n(Functions are off for this turn. Reply in plain words, with what you know.)"
_ROLE = "You are a helpful assistant. "


def about_tools(tools: list[dict[str, Any]], style: Style, system: str | None) -> str:
    """After the conversation's own system text, if it has some."""
    opening = _ROLE if system is None else f"{system}\n\n"
    example = style.write([{"name": "function_name", "arguments": {"parameter": "value"}}])
    return (
        f"{opening}You can call these functions:\n<tools>{dumped(tools)}"
        "</tools>\n\nIf the user asks for something that one of them gives, call it like this:\n"
        f"{example}\nList several calls if you need several. For any other question, call nothing, "
        "and answer in plain words from what you know."
    )


def about_results(results: Iterable[tuple[str, str]]) -> str:
    """Each is a function's name and what it returned."""
    listed = "\n".join(f"The function {name} returned: {result}" for name, result in results)
    return (
        f"{listed}\n\nAnswer my question in words, using these results. "
        "Only if you still need something else, call a function for that."
    )
