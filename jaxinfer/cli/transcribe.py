"""`jaxinfer transcribe`: a recording's text on stdout, as it is recognized."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, Option

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.cli.output import show
from jaxinfer.errors import ConfigError
from jaxinfer.speech.subtitles import SUBTITLES
from jaxinfer.speech.transcript import Transcript, joined


@with_source
def transcribe(
    source: Source,
    file: Annotated[str | None, Argument(help="An audio or video file. - is stdin.")] = None,
    format: Annotated[
        Literal["text", "json", "srt", "vtt"], Option(case_sensitive=False, help="What to print.")
    ] = "text",
    language: Annotated[str | None, Option(help="A code such as en, or auto.")] = None,
    translate: Annotated[bool | None, Option(help="Write it in English.")] = None,
    words: Annotated[bool, Option("--words", help="With json, time each word.")] = False,
    prompt: Annotated[str, Option(help="Text that came before, such as names to spell.")] = "",
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    num_beams: int | None = None,
    vad: Annotated[bool | None, Option(help="Skip all that is not speech.")] = None,
) -> None:
    """Transcribe a recording."""
    source, file = source.split(file)
    if file is None:
        raise ConfigError("name the FILE to transcribe")
    if words and format != "json":
        raise ConfigError("--words needs --format json")
    flags = {
        "speech.language": language,
        "speech.vad.enabled": vad,
        "generation.sampling.temperature": temperature,
        "generation.search.num_beams": num_beams,
    }
    options = {
        "task": {True: "translate", False: "transcribe", None: None}[translate],
        "timestamps": "word" if words else "none" if format == "text" else "segment",
        "prompt": prompt,
    }
    settings = source.settings(flags)
    from jaxinfer.loader.models import load_model

    loaded = load_model(settings, compile_all=False)
    pieces = loaded.transcriber.transcribe(sys.stdin.buffer if file == "-" else file, options)
    for text in {"text": _text, "json": _json, **SUBTITLES}[format](pieces):
        show(text, sys.stdout)


def _text(pieces: Iterable[Transcript]) -> Iterator[str]:
    yield from (piece.text for piece in pieces)
    yield "\n"


def _json(pieces: Iterable[Transcript]) -> Iterator[str]:
    yield json.dumps(asdict(joined(pieces)), ensure_ascii=False) + "\n"
