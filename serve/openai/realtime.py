"""The Realtime WebSocket. It uses the model only while it has audio to transcribe."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

import msgspec
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from jaxinfer.errors import Error
from jaxinfer.serve.bodies import Fields, check_origin
from jaxinfer.serve.errors import Failure, Refused, reported
from jaxinfer.serve.json_limits import parse_json
from jaxinfer.serve.openai.audio import speech_model
from jaxinfer.serve.openai.realtime_session import Session
from jaxinfer.serve.served import SpeechThreads
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import new_id

_LONGEST_ID = 512  # as OpenAI's
_TURN_MESSAGES, _SHORT_BYTES = 64, 8192


async def serve(service: Service, socket: WebSocket) -> None:
    route, began, session = socket.scope["route"].path, time.perf_counter(), None
    note = partial(service.journal.write, id=socket.scope["request_id"], route=route)
    model, models = "", service.models
    try:
        with ExitStack() as held:
            check_origin(socket.headers, service.settings.server)
            name = await speech_model(models, socket.query_params.get("model"))
            slot = await models.choose(name, "transcribe")
            model, note = slot.name, partial(note, model=slot.name)
            service.sessions.hold(socket, 1)
            held.callback(service.sessions.release, socket)
            served = await models.residency.acquire(slot, held)
            session = Session(served.loaded.transcriber, model)
            await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
            note("request_start")
            with suppress(WebSocketDisconnect):
                await _converse(service, socket, session, served.live_threads)
    except Exception as error:
        failure = reported(error, socket.scope["request_id"])
        status, is_open = failure.status, socket.application_state != WebSocketState.CONNECTING
        note("request_error" if is_open else "request_rejected", status=status, code=failure.code)
        if not is_open:
            service.rejections.write(failure, socket.scope)
        await (_hang_up(socket, failure) if is_open else _refuse(socket, failure))
    else:
        status = 101
        note(
            "request_done", audio_seconds=session.audio_seconds, seconds=time.perf_counter() - began
        )
    service.metrics.count_request(model, route, status)
    if session:
        service.metrics.count_audio(model, session.audio_seconds)


async def _converse(
    service: Service, socket: WebSocket, session: Session, threads: SpeechThreads
) -> None:
    """Messages are read only as fast as they are transcribed, which holds a fast sender back."""
    await _send(socket, session.describe("session.created"))
    while (messages := await _arrivals(service, socket))[-1]["type"] != "websocket.disconnect":
        async for event in threads.each(_answers(session, messages)):
            await _send(socket, event)


async def _arrivals(service: Service, socket: WebSocket) -> list[Message]:
    """The next message, and any that are already waiting. These share one turn of a thread."""
    try:
        async with asyncio.timeout(service.idle_timeout):
            messages = [await socket.receive()]
    except TimeoutError:
        why = f"nothing has come for {service.idle_timeout:g} s, which is server.idle_timeout"
        raise Refused(408, "session_idle", why) from None
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            while len(messages) < _TURN_MESSAGES and _is_short(messages[-1]):
                messages.append(await socket.receive())
    return messages


def _is_short(message: Message) -> bool:
    return 0 < len(message.get("bytes") or message.get("text") or "") < _SHORT_BYTES


def _answers(session: Session, messages: list[Message]) -> Iterator[Fields]:
    """A client's mistake leaves its session open."""
    for message in [*messages, None]:
        event = Fields()
        try:
            if message is None:
                yield from session.catch_up()
            elif (pcm := message.get("bytes")) is not None:
                session.append_audio(pcm)
            else:
                yield from session.answer(event := parse_json(message["text"].encode()))
        except Error as error:
            if (failure := Failure.of(error)).status >= 500:
                raise
            yield _error(failure, event.get("event_id"))


def _error(failure: Failure, cause: object = None) -> Fields:
    id = cause[:_LONGEST_ID] if isinstance(cause, str) else None
    return {"type": "error", "error": failure.for_openai()["error"] | {"event_id": id}}


async def _send(socket: WebSocket, event: Fields) -> None:
    await socket.send_text(msgspec.json.encode(event | {"event_id": new_id("event_")}).decode())


async def _refuse(socket: WebSocket, failure: Failure) -> None:
    with suppress(OSError):
        await socket.send_denial_response(failure.response(socket.scope["path"]))


async def _hang_up(socket: WebSocket, failure: Failure) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):  # it may have left
        await _send(socket, _error(failure))
        await socket.close(1011 if failure.status >= 500 else 1000)
