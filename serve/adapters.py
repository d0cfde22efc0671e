"""Loading and unloading the adapters that the config names, on vLLM's routes."""

import asyncio

import msgspec
from starlette.responses import Response

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.serve.call import Call
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.fields import only
from jaxinfer.serve.wire import json_response


class _Body(msgspec.Struct):
    lora_name: str


async def _name(call: Call) -> str:
    """A client never chooses a path."""
    name = (await call.read(_Body, {"lora_path": only()})).lora_name
    if name not in call.service.settings.adapters:
        raise Refused(404, "model_not_found", f"{name!r:.200} is not in the config's [adapters]")
    return name


async def load(call: Call) -> Response:
    name, service = await _name(call), call.service
    try:
        await asyncio.to_thread(
            service.processor.load_adapter, name, service.settings.adapters[name]
        )
    except ModelError as error:
        raise RequestError(str(error)) from None
    return json_response({"lora_name": name, "loaded": True})


async def unload(call: Call) -> Response:
    await asyncio.to_thread(call.service.processor.engine.unload_adapter, name := await _name(call))
    return json_response({"lora_name": name, "loaded": False})
