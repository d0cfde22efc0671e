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
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import json_response


async def health(call: Call) -> Response:
    if call.service.loaded.stopped:  # the reason is in the log, as this route has no key
        return json_response({"status": "failed"}, 503)
    return json_response({"status": "ok"})


async def metrics(call: Call) -> Response:
    text = prometheus_client.generate_latest(call.service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def _card(service: Service, id: str) -> dict[str, Any]:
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
    } | _abilities(service.loaded)


def _abilities(loaded: LoadedModel) -> dict[str, Any]:
    if not isinstance(loaded, TextModel):
        return {"input_modalities": ["audio"]}
    modalities = ["text", *loaded.prompts.media]
    return {"max_model_len": loaded.plan.max_context, "input_modalities": modalities}


async def models(call: Call) -> Response:
    ids = call.service.model_ids
    cards, ends = [_card(call.service, id) for id in ids], {"first_id": ids[0], "last_id": ids[-1]}
    return json_response({"object": "list", "data": cards, "has_more": False} | ends)


async def model(call: Call) -> Response:
    id = call.service.check_model(call.request.path_params["id"])
    return json_response(_card(call.service, id))


class _Text(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _Tokens(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]


async def tokenize(call: Call) -> Response:
    fields, processor = await call.read_json(), call.service.processor
    call.service.check_model(fields.get("model"))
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
    fields, processor = await call.read_json(), call.service.processor
    call.service.check_model(fields.get("model"))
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
