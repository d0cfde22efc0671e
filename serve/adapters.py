"""Loading and unloading the adapters that the config names, on vLLM's routes."""

import asyncio

import msgspec
from starlette.responses import Response

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.serve.call import Call
from jaxinfer.serve.errors import Refused
from jaxinfer.serve.fields import only
from jaxinfer.serve.wire import json_response


class AdapterRequest(msgspec.Struct):
    lora_name: str


async def _name(call: Call) -> str:
    """A client never chooses a path."""
    name = (await call.read(AdapterRequest, {"lora_path": only()})).lora_name
    if not (slot := next((s for s in call.service.models.slots if name in s.adapters), None)):
        raise Refused(404, "model_not_found", f"{name!r:.200} is not in the config's [adapters]")
    await call.choose_model(slot.name)
    return name


async def load(call: Call) -> Response:
    name = await _name(call)
    try:
        folder = call.served.settings.adapters[name]
        await asyncio.to_thread(call.processor.load_adapter, name, folder)
    except ModelError as error:
        raise RequestError(str(error)) from None
    return json_response({"lora_name": name, "loaded": True})


async def unload(call: Call) -> Response:
    name = await _name(call)
    await asyncio.to_thread(call.processor.engine.unload_adapter, name)
    return json_response({"lora_name": name, "loaded": False})
