"""Calls with which a model ends its turn, having never closed its reasoning."""

import re

from jaxinfer.text.stops import Held
from jaxinfer.text.tools.parser import ToolParser


class TrailingCalls:
    """Holds back the calls in the reasoning, until other text follows them."""

    def __init__(self, tools: ToolParser) -> None:
        self._trial, self._held = tools.fresh(), Held()
        # No piece then has both the text before a call and that call's name.
        self._cuts = re.compile(f"(?<={re.escape(tools.style.opener[-1])})")

    def add(self, text: str) -> str:
        """What is certain to be reasoning."""
        certain = ""
        for piece in self._cuts.split(text):
            self._held.add(piece)
            if any(isinstance(part, str) for part in self._trial.feed(piece)):
                whole = self._held.take()
                certain += whole[: (at := len(whole) - self._trial.held)]
                self._held.add(whole[at:])
        return certain

    def release(self) -> str:
        return self._held.take()

    def take_calls(self) -> str:
        """What it holds, if that is whole calls and nothing else."""
        trial = self._trial.fresh()
        parts = trial.feed(str(self._held), is_last=True)
        are_calls = parts and not any(isinstance(part, str) for part in parts)
        return self._held.take() if are_calls and not trial.has_broken_call else ""
