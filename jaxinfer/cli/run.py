"""`jaxinfer run`: one prompt, with the answer on stdout and all else on stderr."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import replace
from typer import Argument, Option

from jaxinfer.cli.arguments import (
    Adapter,
    Source,
    Spec,
    spec_flags,
    with_source,
)
from jaxinfer.cli.chat import converse
from jaxinfer.cli.output import print_reply
from jaxinfer.cli.request import CONSTRAINT_FIELDS, cli_options, cli_prompt, piped_text
from jaxinfer.errors import ConfigError
from jaxinfer.multimodal.attachments import attached
from jaxinfer.results import why_cut


@with_source
def run(
    source: Source,
    text: Annotated[
        str | None, Argument(metavar="PROMPT", help="The user's turn, after any text on stdin.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="The same, but it reads stdin only if it is -.")
    ] = None,
    messages: Annotated[Path | None, Option(help="A JSON file of messages, and any tools.")] = None,
    prompt_ids: Annotated[
        str | None, Option(help="The prompt as token ids, such as 1,2,3.")
    ] = None,
    image: Annotated[list[str] | None, Option(help="An image file. May be repeated.")] = None,
    video: Annotated[list[str] | None, Option(help="A video file. May be repeated.")] = None,
    audio: Annotated[list[str] | None, Option(help="A sound file. May be repeated.")] = None,
    chat: Annotated[bool, Option(help="Apply the chat template.")] = True,
    max_tokens: Annotated[int | None, Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    repetition_penalty: float | None = None,
    seed: Annotated[str | None, Option(help="A 64-bit integer, or random.")] = None,
    num_beams: int | None = None,
    thinking: bool | None = None,
    thinking_budget: Annotated[int | None, Option(help="The most tokens of reasoning.")] = None,
    reasoning_effort: str | None = None,
    stop: Annotated[list[str] | None, Option(help="Ends the answer. May be repeated.")] = None,
    reasoning_stop: Annotated[list[str] | None, Option(help="The same, in reasoning.")] = None,
    stop_token_id: list[int] | None = None,
    clear_stops: Annotated[bool, Option("--clear-stops", help="Drop the config's stops.")] = False,
    json_object: Annotated[bool, Option("--json-object", help="Answer in JSON.")] = False,
    json_schema: Annotated[Path | None, Option(help="Answer by the schema in this file.")] = None,
    grammar: Annotated[Path | None, Option(help="Answer by the GBNF in this file.")] = None,
    regex: Annotated[str | None, Option(help="Answer with a match of this.")] = None,
    choice: Annotated[list[str] | None, Option(help="Answer with one of these.")] = None,
    raw_output: Annotated[bool | None, Option(help="Print everything, undivided.")] = None,
    print_token_ids: Annotated[bool | None, Option(help="Print the reply's ids to stderr.")] = None,
    adapter: Adapter = None,
    spec: Spec = None,
) -> None:
    """Answer one prompt. In a terminal and without one, chat."""
    if prompt is None and messages is None and prompt_ids is None:
        source, text = source.split(text)
    if sum(given is not None for given in (text, prompt, messages, prompt_ids)) > 1:
        raise ConfigError("give only one of PROMPT, --prompt, --messages and --prompt-ids")
    sampling = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    stops = {"stop": stop, "reasoning_stop": reasoning_stop, "stop_token_ids": stop_token_id}
    flags: dict[str, Any] = {
        "model.vision": True if image or video else None,
        "model.audio": True if audio else None,
        "adapters": {adapter: adapter} if adapter else None,
        "generation.max_tokens": max_tokens,
        "generation.thinking": thinking,
        "generation.thinking_budget": thinking_budget,
        "generation.search.num_beams": num_beams,
        "cli.reasoning_effort": reasoning_effort,
        "cli.raw_output": raw_output,
        "cli.print_token_ids": print_token_ids,
        **{f"generation.sampling.{name}": value for name, value in sampling.items()},
        **{f"cli.{name}": given or ([] if clear_stops else None) for name, given in stops.items()},
        **_constraint(json_object, json_schema, grammar, regex, choice),
    }
    if "-" in (text, prompt):
        prompt = piped_text()
    elif text is not None:
        prompt = _after_piped(text)
    if prompt is not None or messages is not None:  # either replaces the file's whole choice
        flags["cli"] = {"prompt": prompt, "messages": messages}
    settings = source.settings(flags | spec_flags(spec))
    asked = settings.cli
    if asked.prompt is None and asked.messages is None and prompt_ids is None:
        if sys.stdin and sys.stdin.isatty() and chat and not (image or video or audio):
            return converse(settings, None, adapter)
        asked = replace(asked, prompt=_after_piped("") or None)
    question, tools = (_ids(prompt_ids), None) if prompt_ids is not None else cli_prompt(asked)
    if not chat and (image or video or audio):
        raise ConfigError("--image, --video and --audio need a conversation, so not --no-chat")
    question = attached(question, image, video, audio)
    options = cli_options(settings) | {"chat": chat, "tools": tools, "adapter": adapter}

    from jaxinfer.frontend import blocking
    from jaxinfer.loader.models import TextModel

    processor = TextModel(settings, compile_all=False)
    request_state = processor.prepare(question, options)
    if len(request_state.replies) == 1:
        replies = [print_reply(processor, request_state)]
    else:
        (first,) = blocking.complete(processor, [request_state])
        replies = [first, *first.others]
        print(*(reply.text for reply in replies), sep="\n")
    for reply in replies:
        for call in reply.message.get("tool_calls", ()):
            print(json.dumps(call, ensure_ascii=False))
        if reason := why_cut(reply):
            print(f"warning: {reason}", file=sys.stderr)
        if settings.cli.print_token_ids:
            print(*reply.token_ids, file=sys.stderr)


def _after_piped(text: str) -> str:
    piped = piped_text() if sys.stdin and not sys.stdin.isatty() else ""
    return "\n\n".join(filter(None, [piped.rstrip("\n"), text]))


def _constraint(
    json_object: bool, schema: Path | None, grammar: Path | None, regex: str | None, choices: Any
) -> dict[str, Any]:
    """A flag replaces the file's whole constraint."""
    fields = {
        "json_schema_file": schema,
        "grammar_file": grammar,
        "regex": regex,
        "choices": choices or None,
    }
    given = [kind for kind, field in CONSTRAINT_FIELDS.items() if fields[field] is not None]
    given += ["json_object"] * json_object
    if len(given) > 1:
        raise ConfigError(
            "give only one of --json-object, --json-schema, --grammar, --regex and --choice"
        )
    return {"cli.constraint": fields | {"kind": given[0]}} if given else {}


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise ConfigError("--prompt-ids takes whole numbers, such as 1,2,3") from None
