"""Transcriptions and translations of an uploaded file."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, Literal

import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.responses import PlainTextResponse, Response

from jaxinfer.config.speech_options import CueLimits, read_cue_limits
from jaxinfer.errors import MediaError, RequestError
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import AUDIO, refuse_unsupported
from jaxinfer.serve.json_limits import parse_json
from jaxinfer.serve.models import Models
from jaxinfer.serve.openai import common
from jaxinfer.serve.wire import event, json_response
from jaxinfer.speech.subtitles import SUBTITLES
from jaxinfer.speech.transcript import Segment, Transcript, joined
from jaxinfer.speech.whisper_window import compression_ratio

USUAL_NAME = "whisper-1"  # OpenAI's, which many clients send unasked
_DAY, _LEAST_BYTES = 24 * 3600, 400  # for a second, which is half of what Opus needs


class ServerVad(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["server_vad"]
    threshold: float | None = None
    prefix_padding_ms: int | None = None
    silence_duration_ms: int | None = None

    @property
    def options(self) -> Fields:
        tuning = {name: getattr(self, name) for name in ServerVad.__struct_fields__[1:]}
        return {"vad": True} | tuning


class _Form(msgspec.Struct):
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    chunking_strategy: Literal["auto"] | ServerVad | None = None
    stream: bool = False
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = None
    seed: int | None = None
    num_beams: int | None = None
    blank_penalty: float | None = None
    cache_salt: str | None = None
    max_line_width: int | None = None
    max_line_count: int | None = None
    max_duration: float | None = None

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")

    @property
    def options(self) -> Fields:
        names = "language", "prompt", "temperature", "seed", "num_beams", "blank_penalty"
        options = {name: getattr(self, name) for name in (*names, "cache_salt")}
        if self.response_format in SUBTITLES:
            options["timestamps"] = "word"
        elif self.is_timed:
            options["timestamps"] = max(self.timestamp_granularities, default="segment")
        return options | (
            vad.options if isinstance(vad := self.chunking_strategy, ServerVad) else {}
        )

    def cue_limits(self) -> CueLimits:
        given = {name: getattr(self, name) for name in CueLimits.__struct_fields__}
        named = [name for name, value in given.items() if value is not None]
        if named and self.response_format not in SUBTITLES:
            raise RequestError(f"{named[0]} needs the response_format srt or vtt")
        return read_cue_limits(**given)


async def speech_model(models: Models, name: object) -> object:
    """The name of the one that is meant. OpenAI's stands for a server's only speech model."""
    if name != USUAL_NAME or models.named(name):
        return name
    use_of = models.residency.use_of
    speaking = [slot.name for slot in models.slots if await use_of(slot) == "transcribe"]
    return speaking[0] if len(speaking) == 1 else name


async def transcribe(call: Call) -> Response:
    return await _answer(call, "transcribe")


async def translate(call: Call) -> Response:
    return await _answer(call, "translate")


async def _answer(call: Call, task: str) -> Response:
    fields = _fields(parts := await call.read_form())
    await call.choose_model(
        await speech_model(call.service.models, fields.get("model")), "transcribe"
    )
    transcriber = call.served.loaded.transcriber
    refuse_unsupported(fields, AUDIO)
    form = convert(fields, _Form, strict=False)
    if not isinstance(file := parts.get("file"), UploadFile):
        raise RequestError("file is needed, and must be uploaded as a file")
    if form.timestamp_granularities and form.response_format != "verbose_json":
        raise RequestError("timestamp_granularities needs the response_format verbose_json")
    if form.stream and form.is_timed:
        raise RequestError("stream needs the response_format json or text")
    limits = form.cue_limits()
    pieces = transcriber.transcribe(file.file, form.options | {"task": task})
    longest = max(_DAY, call.service.settings.server.max_request_size // _LEAST_BYTES)
    await call.unless_left(call.served.take_turn(call.cleanup))
    call.audio_seconds = 0.0
    call.note("request_start")

    async def transcribed() -> AsyncIterator[Transcript]:
        async for piece in call.served.file_threads.each(pieces):
            call.check_client()
            if piece.duration > longest:  # silence packs into almost nothing
                message = f"the audio is longer than {longest / 3600:.0f} hours"
                raise MediaError(message, "media_budget_exceeded")
            call.audio_seconds = piece.duration
            if piece.text:
                call.first_delta = call.first_delta or time.perf_counter()
            yield piece

    if form.stream:  # a file that is no audio is refused before the stream begins
        return call.stream(_events(await anext(rest := transcribed()), rest), common.failure_event)
    return await asyncio.to_thread(
        _response, form, limits, task, [piece async for piece in transcribed()]
    )


def _fields(parts: FormData) -> Fields:
    """Clients spell a list as `name[]`, and an object as `name[key]` or in JSON."""
    plain, lists, objects = (
        Fields(),
        defaultdict[str, list[Any]](list),
        defaultdict[str, Fields](dict),
    )
    for spelling, value in parts.multi_items():
        name, bracket, key = spelling.removesuffix("]").partition("[")
        if key:
            objects[name][key] = value
        elif bracket or name == "timestamp_granularities":
            lists[name].append(value)
        elif name == "chunking_strategy" and str(value).startswith("{"):
            objects[name] = parse_json(str(value).encode())
        elif value != "":
            plain[name] = value
    return plain | lists | objects


async def _events(
    piece: Transcript | None, rest: AsyncIterator[Transcript]
) -> AsyncIterator[bytes]:
    texts = []
    while piece:
        if piece.text:
            texts.append(piece.text)
            yield event({"type": "transcript.text.delta", "delta": piece.text})
        piece = await anext(rest, None)
    yield event({"type": "transcript.text.done", "text": "".join(texts).strip()})
    yield common.DONE


def duration_usage(seconds: float) -> Fields:
    return {"type": "duration", "seconds": math.ceil(seconds)}


def _response(form: _Form, limits: CueLimits, task: str, pieces: list[Transcript]) -> Response:
    whole, unsniffed = joined(pieces), {"x-content-type-options": "nosniff"}
    if form.response_format in SUBTITLES:
        return PlainTextResponse(
            "".join(SUBTITLES[form.response_format](pieces, limits)), 200, unsniffed
        )
    if form.response_format == "text":
        return PlainTextResponse(whole.text + "\n", 200, unsniffed)
    answer: Fields = {"text": whole.text, "usage": duration_usage(whole.duration)}
    if form.response_format == "json":
        return json_response(answer)
    told = "" if form.language in (None, "auto") else form.language
    language = "en" if task == "translate" else whole.language or told
    answer |= {"task": task, "language": language, "duration": whole.duration}
    answer["segments"] = [_segment(*numbered) for numbered in enumerate(whole.segments)]
    if "word" in form.timestamp_granularities:
        answer["words"] = [{"word": w.text, "start": w.start, "end": w.end} for w in whole.words]
    return json_response(answer)


def _segment(id: int, segment: Segment) -> Fields:
    names = "start", "end", "temperature", "avg_logprob", "no_speech_prob"
    return {name: getattr(segment, name) for name in names} | {
        "id": id,
        "seek": int(100 * segment.start),
        "text": f" {segment.text}",  # as OpenAI's, which clients join as they are
        "tokens": segment.token_ids,
        "compression_ratio": compression_ratio(segment.text.encode()),
    }
