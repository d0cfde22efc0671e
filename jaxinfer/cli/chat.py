"""`jaxinfer chat`: a conversation in the terminal."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from jaxinfer.cli.arguments import (
    Adapter,
    Source,
    Spec,
    spec_flags,
    with_source,
)
from jaxinfer.cli.output import print_reply, show
from jaxinfer.cli.request import cli_options
from jaxinfer.config import Settings
from jaxinfer.errors import ContextLengthError, RequestError
from jaxinfer.platform import interrupts

if TYPE_CHECKING:
    from jaxinfer.frontend.processor import Processor

_HELP = """\
/clear starts again, /retry asks the last question again, and /exit or Ctrl-D leaves.
Ctrl-C stops a reply. End a line with \\ to go on in the next.
"""


@with_source
def chat(
    source: Source,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    thinking: bool | None = None,
    adapter: Adapter = None,
    spec: Spec = None,
) -> None:
    """Talk with a model."""
    flags: dict[str, Any] = {
        "generation.sampling.temperature": temperature,
        "generation.thinking": thinking,
    }
    flags |= {"adapters": {adapter: adapter} if adapter else None}
    converse(source.settings(flags | spec_flags(spec)), system, adapter)


def converse(settings: Settings, system: str | None, adapter: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` its editing and history)
    options = cli_options(settings) | {"num_return_sequences": 1, "adapter": adapter}
    from jaxinfer.loader.models import TextModel

    processor = TextModel(settings, compile_all=False)
    opening: list[Any] = [{"role": "system", "content": system}] * bool(system)
    processor.prepare(
        [*opening, {"role": "user", "content": "Hi"}], options
    )  # to fail now, if ever
    _note(f"{processor.plan.bundle.info.name}\n{_HELP}")
    with interrupts.ending_at_once(), interrupts.raising():
        _take_turns(processor, opening, options)


def _take_turns(processor: "Processor", opening: list[Any], options: dict[str, Any]) -> None:
    turns: list[dict[str, Any]] = []
    while (line := _read()) not in ("/exit", "/quit"):
        if line == "/clear":
            turns = []
        elif line == "/retry" and turns:
            turns = turns[:-2] + (_turn(processor, opening + turns[:-1], options) or turns[-2:])
        elif line.startswith("/") and line[1:].isalpha():
            _note(_HELP)
        elif line:
            turns += _turn(
                processor, [*opening, *turns, {"role": "user", "content": line}], options
            )


def _read() -> str:
    lines: list[str] = []
    try:
        while (line := input(("  " if lines else "> ") * sys.stdin.isatty())).endswith("\\"):
            lines.append(line[:-1])
    except (EOFError, KeyboardInterrupt) as leaving:
        _note("\n")
        return "/exit" if isinstance(leaving, EOFError) else ""
    return "\n".join([*lines, line]).strip()


def _turn(processor: "Processor", messages: list[Any], options: dict[str, Any]) -> list[Any]:
    """The last message and its answer, or neither if there was none."""
    pieces: list[str] = []
    try:
        with interrupts.insisting():
            done = print_reply(processor, processor.prepare(messages, options), pieces.append)
    except KeyboardInterrupt:
        _note("\n[stopped]\n\n")
        return [messages[-1], {"role": "assistant", "content": "".join(pieces)}] * any(pieces)
    except RequestError as error:
        _note(
            f"error: {error}{'. /clear starts again.' * isinstance(error, ContextLengthError)}\n\n"
        )
        return []
    tokens = done.usage.completion_tokens
    cut = ", cut off at the limit" * (done.finish_reason == "length")
    speed, drafted = max(tokens - 1, 0) / done.timings.decode, done.timings.drafted_tokens
    drafts = f", {done.timings.accepted_tokens} of {drafted} drafts accepted" * bool(drafted)
    _note(f"[{tokens} tokens, {speed:.1f} tokens/s{drafts}{cut}]\n\n")
    return [messages[-1], done.message]


def _note(text: str) -> None:
    show(text, sys.stderr, dim=True)
