"""The routes that generate nothing: health, metrics, models, tokens and the chat page."""

import base64
import hashlib
import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
import prometheus_client
from starlette.responses import HTMLResponse, Response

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
    """A reason is only in the log, as this route has no key. One of several can load again."""
    models = call.service.models
    if not models.are_several and any(served.loaded.stopped for _, served in models.residency):
        return json_response({"status": "failed"}, 503)
    return json_response({"status": "ok"})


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


class _Text(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _Tokens(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


async def tokenize(call: Call) -> Response:
    await call.choose_model((fields := await call.read_json()).get("model"))
    processor = call.processor
    if "messages" in fields:
        chat = convert(fields, ChatRequest)
        ids = await prompt_ids(call, chat.prompt(), chat.prompt_options)
    elif (body := convert(fields, _Text)).add_special_tokens:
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
    ids = convert(fields, _Tokens).tokens
    text = await call.preprocess(lambda: processor.tokenizer.decode(processor.tokenize(ids, {})))
    return json_response({"prompt": text})


@cache
def _page() -> tuple[str, dict[str, str]]:
    """The policy lets the page run its own script and style, and nothing else."""
    html = Path(__file__).with_name("chat.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return html, {"content-security-policy": "; ".join(rules)}


async def page(call: Call) -> Response:
    html, headers = _page()
    return HTMLResponse(html, headers=headers)
