"""`jaxinfer run`: one prompt, with the answer streamed to stdout and reasoning to stderr."""

import json
import sys
from typing import Annotated

import typer

from jaxinfer.api import stream_reply
from jaxinfer.cli.arguments import Card, Model, Overrides, read_settings
from jaxinfer.config.schema import Cli
from jaxinfer.errors import ConfigError
from jaxinfer.pipeline import Pipeline
from jaxinfer.text.prompts import Prompt


def run(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="The user's turn.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    chat: Annotated[bool, typer.Option(help="Apply the chat template.")] = True,
    card: Card = None,
    overrides: Overrides = None,
) -> None:
    """Answer one prompt."""
    flags: dict[str, object] = {
        "model.card": card,
        "generation.max_tokens": max_tokens,
        "generation.sampling.temperature": temperature,
    }
    if prompt is not None:  # it replaces the file's choice, whichever that was
        flags |= {"cli.prompt": prompt, "cli.messages": ""}
    settings = read_settings(model, overrides, flags)
    question = _prompt(settings.cli)
    pipeline = Pipeline(settings, compile_all=False)
    reply = pipeline.prepare(
        question, {"chat": chat, "stop_token_ids": settings.cli.stop_token_ids}
    )
    is_reasoning = False
    for delta in stream_reply(pipeline, reply):
        is_reasoning |= bool(delta.reasoning)
        ending = "\n" * (is_reasoning and bool(delta.text))
        print(delta.reasoning, end=ending, file=sys.stderr, flush=True)
        is_reasoning &= not delta.text
        print(delta.text, end="", flush=True)
    print(flush=True)
    if settings.cli.print_token_ids:
        print(*reply.completion().token_ids, file=sys.stderr)


def _prompt(settings: Cli) -> Prompt:
    if settings.messages is None:
        if settings.prompt is None:
            raise ConfigError("give a prompt with --prompt, or set cli.prompt or cli.messages")
        return settings.prompt
    if settings.prompt is not None:
        raise ConfigError("set cli.prompt or cli.messages, not both")
    try:
        messages = json.loads(settings.messages.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read cli.messages from {settings.messages}: {error}") from None
    if not isinstance(messages, list):
        raise ConfigError(f"{settings.messages} must hold a JSON list of messages")
    return messages
