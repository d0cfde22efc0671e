"""Printing a reply as it arrives: the answer to stdout, and reasoning to stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, TextIO

from jaxinfer.results import Completion

if TYPE_CHECKING:
    from jaxinfer.frontend.processor import Processor
    from jaxinfer.frontend.request_state import RequestState

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, file: TextIO, *, dim: bool = False) -> None:
    """On a terminal, a model's text cannot move the cursor or send commands."""
    if file.isatty():
        text = _CONTROLS.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if dim and text else text
    print(text, end="", file=file, flush=True)


def print_reply(
    processor: Processor,
    request_state: RequestState,
    on_text: Callable[[str], None] = lambda _: None,
) -> Completion:
    from jaxinfer.frontend import blocking

    is_reasoning = False
    with closing(blocking.updates(processor, [request_state])) as updates:
        for _, update in updates:
            if isinstance(update, Completion):
                show("\n" * is_reasoning, sys.stderr)
                show("\n" * bool(update.text or not update.tool_calls), sys.stdout)
                return update
            is_reasoning |= bool(update.reasoning)
            show(
                update.reasoning + "\n" * (is_reasoning and bool(update.text)), sys.stderr, dim=True
            )
            is_reasoning &= not update.text
            show(update.text, sys.stdout)
            on_text(update.text)
    raise AssertionError("a reply ends with its completion")
