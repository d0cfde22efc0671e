"""The `[cli]` section as a prompt and its options."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from jaxinfer.config.schema import Cli, Constraint, Settings
from jaxinfer.errors import ConfigError
from jaxinfer.multimodal.attachments import attached

if TYPE_CHECKING:
    from jaxinfer.frontend.prompts import Prompt

_MAX_FILE_BYTES = 64 * 2**20
CONSTRAINT_FIELDS = {  # of `cli.constraint`, by its kind
    "grammar": "grammar_file",
    "json_schema": "json_schema_file",
    "regex": "regex",
    "choice": "choices",
}


def cli_prompt(settings: Cli) -> tuple[Prompt, Any]:
    """The prompt, and any tools that the messages file lists."""
    if settings.messages is None:
        if settings.prompt is None:
            raise ConfigError(
                "give a prompt, as an argument or on stdin, or set cli.prompt or cli.messages"
            )
        return settings.prompt, None
    if settings.prompt is not None:
        raise ConfigError("set cli.prompt or cli.messages, not both")
    try:
        content = json.loads(_text(settings.messages, "cli.messages"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"cli.messages: {settings.messages} is not JSON: {error}") from None
    match content:
        case [dict(), *_]:
            return attached(content, folder=settings.messages.parent), None
        case {"messages": [dict(), *_] as messages}:
            return attached(messages, folder=settings.messages.parent), content.get("tools")
    raise ConfigError(f"{settings.messages} must hold a JSON list of messages")


def cli_options(settings: Settings) -> dict[str, Any]:
    names = ["stop", "reasoning_stop", "stop_token_ids", "reasoning_effort", "raw_output"]
    options = {name: getattr(settings.cli, name) for name in names}
    thinking = {
        name: getattr(settings.generation, name) for name in ("thinking", "thinking_budget")
    }
    return options | thinking | _constraint(settings.cli.constraint)


def _constraint(constraint: Constraint) -> dict[str, Any]:
    for kind, field in CONSTRAINT_FIELDS.items():
        if (getattr(constraint, field) not in (None, ())) != (kind == constraint.kind):
            raise ConfigError(
                f'cli.constraint.{field} and cli.constraint.kind = "{kind}" go together'
            )
    if constraint.kind not in CONSTRAINT_FIELDS:
        return {"json_schema": {"type": "object"}} if constraint.kind == "json_object" else {}
    value = getattr(constraint, field := CONSTRAINT_FIELDS[constraint.kind])
    return {
        constraint.kind: _text(value, f"cli.constraint.{field}")
        if isinstance(value, Path)
        else value
    }


def piped_text() -> str:
    return _decoded(lambda: nullcontext(sys.stdin.buffer), "the prompt", "stdin")


def _text(path: Path, key: str) -> str:
    return _decoded(lambda: path.open("rb"), key, path)


def _decoded(opened: Callable[[], AbstractContextManager[BinaryIO]], key: str, path: object) -> str:
    """In any UTF, as Windows' shells write UTF-16."""
    try:
        with opened() as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{key}: {path} is larger than 64 MiB")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {key} from {path}: {error}") from None
