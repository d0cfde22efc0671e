"""A model's chat template, which is a stranger's program, and so runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from jaxinfer.text.sandbox import Sandbox, Sandboxes

RENDERERS = Sandboxes("jaxinfer.text.jinja:Renderer", memory=2**29)

_SUBJECT = "the chat template"
# Of processor time. A rendering gets the least, and more for each character that it is given.
_COMPILING_SECONDS = 2.0
_LEAST_SECONDS, _SECONDS_EACH, _MOST_SECONDS = 0.5, 1e-4, 30.0


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self._tokens = source, dict(special_tokens)
        self._compiled()

    def render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        usual: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        if "functools[" in self.source:  # FireFunction's has names of its own
            functions = json.dumps(variables.get("tools") or [], indent=2, ensure_ascii=False)
            usual |= {"functions": functions, "datetime": f"{date.today():%b %d %Y}"}
        variables = self._tokens | usual | variables | {"messages": messages}
        seconds = min(_LEAST_SECONDS + _SECONDS_EACH * len(repr(variables)), _MOST_SECONDS)
        return self._compiled().call(_SUBJECT, seconds, "render", self.source, variables)

    def _compiled(self) -> Sandbox:
        """Which takes no time in one that has done it before."""
        (sandbox := RENDERERS.take()).call(_SUBJECT, _COMPILING_SECONDS, "compile", self.source)
        return sandbox
