"""Every HTTP route, and their description in OpenAPI, which is made from their request types."""

import re
from functools import cache
from typing import Any, NamedTuple

import msgspec
from starlette.responses import Response

import jaxinfer
from jaxinfer.serve import adapters, info, llama_cpp, page, pooling
from jaxinfer.serve.anthropic import messages
from jaxinfer.serve.anthropic.conversation import Conversation
from jaxinfer.serve.call import Call, Handler
from jaxinfer.serve.middleware import OPEN_PATHS
from jaxinfer.serve.openai import audio, chat, completions, responses
from jaxinfer.serve.wire import json_response


class Operation(NamedTuple):
    method: str
    path: str
    handler: Handler
    summary: str
    bodies: tuple[Any, ...] = ()  # the types of which it takes any
    form: Any = None  # the type of its fields besides the file
    query: Any = None


class _ChosenModel(msgspec.Struct):
    model: str | None = None


def _get(path: str, handler: Handler, summary: str, query: Any = None) -> Operation:
    return Operation("GET", path, handler, summary, query=query)


def _post(path: str, handler: Handler, summary: str, *bodies: Any, form: Any = None) -> Operation:
    return Operation("POST", path, handler, summary, bodies, form)


async def openapi(call: Call) -> Response:
    return json_response(document())


_RESPONSE, _CHAT = responses.ResponsesRequest, chat.ChatRequest
ROUTES = [
    _get("/", page.show, "The chat page"),
    _post("/markdown", page.markdown, "Render a reply for the chat page", page.MarkdownRequest),
    _get("/health", info.health, "Whether it is ready for requests"),
    _get("/livez", info.liveness, "Whether it can do without a restart"),
    _get("/version", info.version, "The version of jaxinfer"),
    _get("/openapi.json", openapi, "This document"),
    _get("/metrics", info.metrics, "Metrics for Prometheus"),
    _get("/v1/models", info.models, "List the models and adapters"),
    _get("/v1/models/{id:path}", info.model, "Describe a model"),
    _post("/tokenize", info.tokenize, "Text or messages as tokens", info.TokenizeRequest, _CHAT),
    _post("/detokenize", info.detokenize, "Tokens as text", info.DetokenizeRequest),
    _get("/props", llama_cpp.props, "llama.cpp's properties", _ChosenModel),
    *(
        _post(path, llama_cpp.complete, "llama.cpp's completion", llama_cpp.CompletionRequest)
        for path in ("/completion", "/completions")
    ),
    _post("/infill", llama_cpp.infill, "Fill in the middle", llama_cpp.InfillRequest),
    _post("/v1/load_lora_adapter", adapters.load, "Load an adapter", adapters.AdapterRequest),
    _post("/v1/unload_lora_adapter", adapters.unload, "Unload one", adapters.AdapterRequest),
    _post("/v1/chat/completions", chat.create, "OpenAI's Chat Completions", _CHAT),
    _post("/v1/completions", completions.create, "Complete a text", completions.CompletionRequest),
    _post("/v1/responses", responses.create, "OpenAI's Responses", _RESPONSE),
    _post("/v1/responses/input_tokens", responses.count_tokens, "Count its tokens", _RESPONSE),
    _get("/v1/responses/{id}", responses.retrieve, "A stored response"),
    Operation("DELETE", "/v1/responses/{id}", responses.delete, "Delete a stored response"),
    _get("/v1/responses/{id}/input_items", responses.input_items, "Its input", responses._Page),
    _post("/v1/embeddings", pooling.embed, "Embed texts", pooling.EmbeddingRequest),
    *(
        _post(path, pooling.rerank, "Rank documents for a query", pooling.RerankRequest)
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
    _post("/classify", pooling.classify, "Classify texts", pooling.ClassifyRequest),
    _post("/v1/audio/transcriptions", audio.transcribe, "Transcribe audio", form=audio._Form),
    _post("/v1/audio/translations", audio.translate, "Translate it to English", form=audio._Form),
    _post("/v1/messages", messages.create, "Anthropic's Messages", messages.MessagesRequest),
    _post("/v1/messages/count_tokens", messages.count_tokens, "Count their tokens", Conversation),
]

_UPLOAD = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}, "model": {"type": "string"}},
    "required": ["file"],
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_ANSWERS = {
    "200": {"description": "The answer, as the route's API defines it"},
    "default": {"description": "An error, in the shape of the route's API"},
}


@cache
def document() -> dict[str, Any]:
    used = (its for route in ROUTES for its in (*route.bodies, route.form, route.query) if its)
    types, template = list(dict.fromkeys(used)), "#/components/schemas/{name}"
    references, schemas = msgspec.json.schema_components(types, ref_template=template)
    of_type = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        path = route.path.replace(":path}", "}")
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, of_type, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxinfer", "version": jaxinfer.__version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS],
    }


def _operation(route: Operation, of_type: dict[Any, Any], schemas: Any) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)", route.path)
    ]
    if route.query:
        fields = schemas[of_type[route.query]["$ref"].rpartition("/")[2]]["properties"]
        parameters += [{"name": name, "in": "query", "schema": its} for name, its in fields.items()]
    operation: dict[str, Any] = {
        "operationId": "_".join(re.findall(r"\w+", route.method.lower() + route.path)),
        "summary": route.summary,
        "parameters": parameters,
        "responses": _ANSWERS,
    }
    content = {}
    if bodies := [of_type[its] for its in route.bodies]:
        content["application/json"] = {"schema": {"anyOf": bodies} if bodies[1:] else bodies[0]}
    if route.form:
        content["multipart/form-data"] = {"schema": {"allOf": [_UPLOAD, of_type[route.form]]}}
    if content:
        operation["requestBody"] = {"required": True, "content": content}
    return operation | ({"security": []} if route.path in OPEN_PATHS else {})
