"""The routes that generate nothing: probes, metrics, models and tokens."""

from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
import prometheus_client
from starlette.responses import Response

import jaxinfer
from jaxinfer.errors import RequestError
from jaxinfer.loader.models import LoadedModel, TextModel
from jaxinfer.serve.bodies import convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.generation import prompt_ids
from jaxinfer.serve.openai.chat import ChatRequest
from jaxinfer.serve.residency import Slot
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import json_response


async def health(call: Call) -> Response:
    """A reason is only in the log, as this route has no key."""
    if not call.service.is_ready:
        return json_response({"status": "starting"}, 503)
    return await liveness(call)


async def liveness(call: Call) -> Response:
    if call.service.has_failed:
        return json_response({"status": "failed"}, 503)
    return json_response({"status": "ok"})


async def version(call: Call) -> Response:
    return json_response({"version": jaxinfer.__version__})


async def metrics(call: Call) -> Response:
    text = prometheus_client.generate_latest(call.service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def _card(service: Service, slot: Slot, id: str) -> dict[str, Any]:
    """With the fields of both protocols."""
    return {
        "id": id,
        "object": "model",
        "created": service.started,
        "owned_by": "jaxinfer",
        "type": "model",
        "display_name": id,
        "created_at": datetime.fromtimestamp(service.started, UTC),
        "lifecycle": "active",
        "status": slot.status,
        "task": slot.use,
    } | (_abilities(slot.served.loaded) if slot.served else {})


def _abilities(loaded: LoadedModel) -> dict[str, Any]:
    if loaded.use == "transcribe":
        return {"input_modalities": ["audio"]}
    if not isinstance(loaded, TextModel):
        longest = loaded.pooler(loaded.use).encoder.longest
        return {"max_model_len": longest, "input_modalities": ["text"]}
    modalities = ["text", *loaded.prompts.media]
    return {"max_model_len": loaded.plan.max_context, "input_modalities": modalities}


async def models(call: Call) -> Response:
    cards = [_card(call.service, slot, id) for slot in call.service.models.slots for id in slot.ids]
    ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return json_response({"object": "list", "data": cards, "has_more": False} | ends)


async def model(call: Call) -> Response:
    slot = call.service.models.require(id := call.request.path_params["id"])
    return json_response(_card(call.service, slot, id))


class TokenizeRequest(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeRequest(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    model: str | None = None


async def tokenize(call: Call) -> Response:
    await call.choose_model((fields := await call.read_json()).get("model"))
    processor = call.processor
    if "messages" in fields:
        chat = convert(fields, ChatRequest)
        ids = await prompt_ids(call, chat.prompt(), chat.prompt_options)
    elif (body := convert(fields, TokenizeRequest)).add_special_tokens:
        ids = await call.preprocess(lambda: processor.tokenize(body.prompt, {"chat": False}))
    else:
        processor.prompts.check_size(body.prompt)
        ids = await call.preprocess(lambda: processor.tokenizer.encode(body.prompt))
    return json_response(
        {"count": len(ids), "max_model_len": processor.plan.max_context, "tokens": ids}
    )


async def detokenize(call: Call) -> Response:
    await call.choose_model((fields := await call.read_json()).get("model"))
    processor = call.processor
    if not isinstance(fields.get("tokens"), list):
        raise RequestError("tokens must be a list of token ids")
    ids = convert(fields, DetokenizeRequest).tokens
    text = await call.preprocess(lambda: processor.tokenizer.decode(processor.tokenize(ids, {})))
    return json_response({"prompt": text})
