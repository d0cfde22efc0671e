"""`jaxinfer transcribe`: a recording's text on stdout as it is recognized, or many as files."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated, Literal

from typer import Argument, Option

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.cli.output import show
from jaxinfer.cli.recordings import Recordings, holds_recordings
from jaxinfer.config.speech_options import read_cue_limits
from jaxinfer.config.values import expanded
from jaxinfer.errors import ConfigError
from jaxinfer.speech.subtitles import SUBTITLES
from jaxinfer.speech.transcript import Transcript, joined

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


@with_source
def transcribe(
    source: Source,
    files: Annotated[
        list[str] | None,
        Argument(metavar="FILE...", help="Audio or video files, or folders. - is stdin."),
    ] = None,
    format: Annotated[
        Literal["text", "json", "srt", "vtt"], Option(case_sensitive=False, help="What to write.")
    ] = "text",
    output_dir: Annotated[
        str | None,
        Option(metavar="FOLDER", help="Write files there, and not beside the recordings."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that exist.")] = False,
    max_line_width: Annotated[
        int | None, Option(help="Of a subtitle, in characters.  [default: 42]")
    ] = None,
    max_line_count: Annotated[int | None, Option(help="Of a subtitle.  [default: 2]")] = None,
    max_duration: Annotated[
        float | None, Option(help="Of a subtitle, in seconds.  [default: 7]")
    ] = None,
    language: Annotated[str | None, Option(help="A code such as en, or auto.")] = None,
    translate: Annotated[bool | None, Option(help="Write it in English.")] = None,
    words: Annotated[bool, Option("--words", help="With json, time each word.")] = False,
    prompt: Annotated[str, Option(help="Text that came before, such as names to spell.")] = "",
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None,
    num_beams: int | None = None,
    vad: Annotated[bool | None, Option(help="Skip all that is not speech.")] = None,
) -> None:
    """Transcribe recordings. One is printed, and several are written beside them."""
    source, files = _split(source, files or [])
    if not files:
        raise ConfigError("name the FILE to transcribe")
    cue = {
        "max_line_width": max_line_width,
        "max_line_count": max_line_count,
        "max_duration": max_duration,
    }
    limits = read_cue_limits(**cue)
    if format not in SUBTITLES and (name := next((n for n in cue if cue[n] is not None), None)):
        raise ConfigError(f"--{name.replace('_', '-')} needs --format srt or vtt")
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
        "timestamps": {"text": "none", "json": "word" if words else "segment"}.get(format, "word"),
        "prompt": prompt,
    }
    settings = source.settings(flags)
    paths, recordings = [*map(expanded, files)], None
    if output_dir or paths[1:] or os.path.isdir(paths[0]):  # noqa: PTH112
        if "-" in files:
            raise ConfigError("- prints its transcript, so it takes no other FILE or --output-dir")
        folder, suffix = expanded(output_dir) if output_dir else None, _SUFFIXES[format]
        recordings = Recordings(paths, folder, suffix, overwrites=overwrite)
        if not recordings.waiting:
            return recordings.check()
    elif overwrite:
        raise ConfigError("--overwrite needs --output-dir, as one FILE is printed")
    from jaxinfer.loader.models import load_model

    loaded = load_model(settings, compile_all=False)
    transcriber = loaded.transcriber

    def texts(audio: object) -> Iterator[str]:
        pieces = transcriber.transcribe(audio, options)
        if format in SUBTITLES:
            return SUBTITLES[format](pieces, limits)
        return _text(pieces) if format == "text" else _json(pieces)

    if recordings is None:
        for text in texts(sys.stdin.buffer if files == ["-"] else files[0]):
            show(text, sys.stdout)
        return
    texts(b"")  # refuses bad options once, and not for each file
    interval = settings.logging.stats_interval / 1000
    recordings.transcribe(lambda path: "".join(texts(path)), loaded.max_concurrency, interval)
    recordings.check()


def _split(source: Source, files: list[str]) -> tuple[Source, list[str]]:
    """If --config names the model, a first argument is a FILE unless it could be a MODEL."""
    if source.model and (not files or holds_recordings(expanded(source.model))):
        source, first = source.split(None)
        return source, files if first is None else [first, *files]
    return source, files


def _text(pieces: Iterable[Transcript]) -> Iterator[str]:
    yield from (piece.text for piece in pieces)
    yield "\n"


def _json(pieces: Iterable[Transcript]) -> Iterator[str]:
    yield json.dumps(asdict(joined(pieces)), ensure_ascii=False) + "\n"
