"""The transcription sessions of OpenAI's Realtime protocol: from a client's events to ours."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec

from jaxinfer.config.speech_options import HIGHEST_RATE, LOWEST_RATE, VAD_TUNING, SpeechOptions
from jaxinfer.errors import RequestError
from jaxinfer.multimodal.audio import RATE, Resampler, Samples
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.fields import only, refuse_unsupported
from jaxinfer.serve.openai.audio import USUAL_NAME, ServerVad
from jaxinfer.serve.wire import new_id
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.speech.transcript import Transcript

_ITEM = "conversation.item.input_audio_transcription"
_TURN_SAMPLES = RATE // 4  # how closely an utterance's usage is counted


class _Format(msgspec.Struct):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Annotated[int, msgspec.Meta(ge=LOWEST_RATE, le=HIGHEST_RATE)] = 24_000


class _TurnDetection(ServerVad):
    """These are for sessions in which a model replies."""

    create_response: bool | None = None
    interrupt_response: bool | None = None
    idle_timeout_ms: None = None


class _Input(msgspec.Struct):
    format: _Format | None = None
    transcription: Fields | None = None
    turn_detection: _TurnDetection | msgspec.UnsetType | None = msgspec.UNSET
    noise_reduction: None = None


class _Audio(msgspec.Struct):
    input: _Input


class _SessionUpdate(msgspec.Struct):
    type: Literal["transcription"]
    audio: _Audio = msgspec.field(default_factory=lambda: _Audio(_Input()))
    include: tuple[()] | None = None


class Session:
    """An item is an utterance. It ends at a commit, or with turn detection at a pause."""

    def __init__(self, transcriber: Transcriber, model: str) -> None:
        self._transcriber, self._model = transcriber, model
        self._id = new_id("sess_")
        self._given = Fields(sample_rate=_Format().rate, cache_salt=self._id)
        self._previous: str | None = None
        self._unheard: list[bytes] = []
        self.audio_seconds = 0.0
        self._restart(self._transcriber.options(self._given))

    def describe(self, kind: str) -> Fields:
        options = self._options
        detection = {"type": "server_vad"} | {name: getattr(options, name) for name in VAD_TUNING}
        hints = {name: getattr(options, name) for name in ("language", "prompt")}
        audio = {
            "format": {"type": "audio/pcm", "rate": options.sample_rate},
            "transcription": {"model": self._model} | hints,
            "turn_detection": detection if options.vad else None,
        }
        session = {"id": self._id, "type": "transcription", "audio": {"input": audio}}
        return {"type": kind, "session": session}

    def answer(self, event: Fields) -> Iterator[Fields]:
        if (kind := event.get("type")) == "input_audio_buffer.append":
            self.append_audio(convert(event.get("audio"), bytes, "audio"))
            return
        yield from self.catch_up()
        match kind:
            case "input_audio_buffer.commit":
                yield from self._commit()
            case "input_audio_buffer.clear":
                self._restart(self._options)
                yield {"type": "input_audio_buffer.cleared"}
            case "session.update":
                yield from self._update(convert(event.get("session"), _SessionUpdate, "session"))
            case other:
                raise RequestError(f"events of type {other!r:.100} are not supported")

    def append_audio(self, pcm: bytes) -> None:
        """It waits for `catch_up`, or for an event of another kind."""
        self._unheard.append(pcm)

    def catch_up(self) -> Iterator[Fields]:
        pcm, self._unheard = b"".join(self._unheard), []
        return self._feed(self._resampler.feed(pcm))

    def _restart(self, options: SpeechOptions) -> None:
        self._stream = self._transcriber.open_stream(options, is_live=True)
        self._options, self._resampler = options, Resampler(options.sample_rate)
        self._begin_item()

    def _begin_item(self) -> None:
        self._item, self._text, self._began = new_id("item_"), "", self.audio_seconds

    def _update(self, session: _SessionUpdate) -> Iterator[Fields]:
        """Audio that came before it is transcribed as it began."""
        wanted, given = session.audio.input, dict(self._given)
        hints = {name: x for name, x in (wanted.transcription or {}).items() if x is not None}
        refuse_unsupported(hints, {"keywords": only([]), "languages": only([]), "delay": only()})
        if (model := hints.get("model", self._model)) not in (self._model, USUAL_NAME):
            message = f"the model {model!r:.200} is not served here, only {self._model!r}"
            raise Refused(404, "model_not_found", f"{message}: another is chosen in the URL")
        given |= {name: hints[name] for name in ("language", "prompt") if name in hints}
        if wanted.format:
            given["sample_rate"] = wanted.format.rate
        if (vad := wanted.turn_detection) is not msgspec.UNSET:
            given |= vad.options if vad else {"vad": False} | dict.fromkeys(VAD_TUNING)
        options = self._transcriber.options(given)
        self._transcriber.open_stream(options, is_live=True)  # which may refuse them
        if self.audio_seconds > self._began:
            yield from self._commit()
        self._given = given
        self._restart(options)
        yield self.describe("session.updated")

    def _commit(self) -> Iterator[Fields]:
        yield from self._feed(self._resampler.finish())
        self._resampler = Resampler(self._options.sample_rate)
        yield from self._events(self._stream.flush())
        yield from self._events([None])

    def _feed(self, blocks: Iterable[Samples]) -> Iterator[Fields]:
        for block in blocks:
            step = _TURN_SAMPLES if self._options.vad else max(1, len(block))
            for part in (block[at : at + step] for at in range(0, len(block), step)):
                self.audio_seconds += len(part) / RATE
                yield from self._events(self._stream.feed(part))

    def _events(self, pieces: Iterable[Transcript | None]) -> Iterator[Fields]:
        for piece in pieces:
            place: dict[str, Any] = {"item_id": self._item, "content_index": 0}
            if piece is None:
                link = {"item_id": self._item, "previous_item_id": self._previous}
                yield {"type": "input_audio_buffer.committed"} | link
                usage = {"type": "duration", "seconds": round(self.audio_seconds - self._began, 3)}
                whole = {"transcript": self._text.strip(), "usage": usage}
                yield {"type": f"{_ITEM}.completed"} | place | whole
                self._previous = self._item
                self._begin_item()
            elif delta := piece.text if self._text else piece.text.lstrip():
                self._text += delta
                yield {"type": f"{_ITEM}.delta", "delta": delta} | place
