"""The routes of llama.cpp's server that editors and front ends call."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from jaxinfer.config import Options
from jaxinfer.errors import RequestError
from jaxinfer.frontend import params
from jaxinfer.frontend.processor import Processor
from jaxinfer.frontend.prompts import Prompt
from jaxinfer.results import Completion, Logprob
from jaxinfer.serve.bodies import Fields, convert
from jaxinfer.serve.call import Call
from jaxinfer.serve.fields import COMPLETIONS
from jaxinfer.serve.generation import Generation
from jaxinfer.serve.openai import common
from jaxinfer.serve.openai.completions import MAX_REPLIES
from jaxinfer.serve.wire import encoded, event, json_response
from jaxinfer.text.infill import Gap

_SAMPLING = ["temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty"]


class _Request(common.ChoicesRequest):
    return_tokens: bool = False
    response_fields: Annotated[list[str], msgspec.Meta(max_length=256)] = []

    def options(self, processor: Processor) -> Options:
        return self.with_decoding(processor.defaults).updated(
            chat=False, logprobs=self.n_probs or None, cache_salt=self.cache_salt
        )


class CompletionRequest(_Request, kw_only=True):
    prompt: str | list[Any]

    def prompts(self, processor: Processor) -> list[Prompt]:
        """A list with a token id in it is one prompt, which may have texts too."""
        given: Any = self.prompt
        is_one = isinstance(given, str) or any(isinstance(part, int) for part in given)
        several = convert([given] if is_one else given, list[str | list[str | int]], "prompt")
        if not 0 < len(several) * (self.n_cmpl or 1) <= MAX_REPLIES:
            raise RequestError(f"prompt is needed, and may ask for up to {MAX_REPLIES} replies")
        return [its if isinstance(its, str) else _mixed(processor, its) for its in several]


def _mixed(processor: Processor, parts: list[str | int]) -> list[int]:
    processor.prompts.check_size("".join(part for part in parts if isinstance(part, str)))
    bos, encode = processor.prompts.bos_token_id, processor.tokenizer.encode
    ids = [id for part in parts for id in (encode(part) if isinstance(part, str) else [part])]
    return ids if bos is None or not parts or isinstance(parts[0], int) else [bos, *ids]


class _File(msgspec.Struct):
    text: str
    filename: str = "tmp"


class InfillRequest(_Request, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = []
    prompt: str = ""  # the start of the cursor's line


async def complete(call: Call) -> Response:
    body = await call.read(CompletionRequest, COMPLETIONS)
    await call.choose_by_label(body.model)
    prompts = await call.preprocess(partial(body.prompts, call.processor))
    return await _answer(call, body, prompts)


async def infill(call: Call) -> Response:
    body = await call.read(InfillRequest, COMPLETIONS)
    await call.choose_by_label(body.model)
    others = [(file.filename, file.text) for file in body.input_extra]
    return await _answer(
        call, body, [Gap(body.input_prefix + body.prompt, body.input_suffix, others)]
    )


async def props(call: Call) -> Response:
    await call.choose_by_label(call.request.query_params.get("model"))
    processor = call.processor
    bundle, media = processor.plan.bundle, processor.prompts.media
    settings = {"params": _settings(processor, processor.defaults)}
    return json_response(
        {
            "default_generation_settings": settings | {"n_ctx": processor.plan.max_context},
            "total_slots": call.served.loaded.max_concurrency,
            "model_alias": call.model,
            "model_path": call.model,  # clients show it, and need not know the disk
            "modalities": {"vision": "image" in media, "audio": "audio" in media},
            "chat_template": processor.prompts.template_source or "",
            **{key: bundle.info.special_tokens.get(key, "") for key in ("bos_token", "eos_token")},
            "is_sleeping": False,
        }
    )


def _settings(processor: Processor, options: Options) -> Fields:
    sampling = params.sampling_params(options, processor.plan.bundle.info.generation, 0)
    limit = -1 if options.max_tokens is None else options.max_tokens
    return {name: getattr(sampling, name) for name in _SAMPLING} | {
        "repeat_penalty": sampling.repetition_penalty,
        "n_predict": limit,
        "max_tokens": limit,
        "stop": options.stop,
        "ignore_eos": options.ignore_eos,
    }


async def _answer(call: Call, body: _Request, prompts: Sequence[Prompt]) -> Response:
    generation, processor = (
        await Generation.start(call, prompts, body.options),
        call.processor,
    )

    def index_of(nth: int, reply: int) -> int:
        return nth * len(generation.states[nth].replies) + reply

    def ending(nth: int, done: Completion) -> msgspec.Raw:
        state, usage = generation.states[nth], done.usage
        total = usage.prompt_tokens + usage.completion_tokens
        reason = "limit" if done.finish_reason == "length" else "eos"
        whole = {
            "index": index_of(nth, done.index),
            "content": "" if body.stream else done.text,
            "tokens": done.token_ids if body.return_tokens else [],
            "stop": True,
            "model": call.model,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": _settings(processor, state.options),
            "prompt": processor.tokenizer.decode(state.prompt),
            "has_new_line": "\n" in done.text,
            "truncated": reason == "limit" and total >= processor.plan.max_context,
            "stop_type": "word" if done.stop_string else reason,
            "stopping_word": done.stop_string or "",
            "timings": common.timings(done),
        } | _probabilities([] if body.stream else done.logprobs or [])
        return encoded(_picked(whole, body.response_fields))

    async def events() -> AsyncIterator[bytes]:
        async for nth, update in generation.updates():
            if isinstance(update, Completion):
                yield event(await generation.compose(partial(ending, nth, update)))
            else:
                piece = {"index": index_of(nth, update.index), "content": update.text}
                yield event(piece | {"stop": False} | _probabilities(update.logprobs))

    if body.stream:
        return call.stream(events(), lambda failure: event(failure.for_llama_cpp()))
    replies = await generation.complete()
    answers = await generation.compose(lambda: [ending(*reply) for reply in replies])
    return json_response(answers if answers[1:] else answers[0])


def _probabilities(logprobs: Sequence[Logprob]) -> Fields:
    def plain(entry: Logprob) -> Fields:
        spelling = {"token": entry.bytes.decode(errors="ignore"), "bytes": list(entry.bytes)}
        return {"id": entry.token_id, "logprob": entry.logprob} | spelling

    listed = [encoded(plain(its) | {"top_logprobs": list(map(plain, its.top))}) for its in logprobs]
    return {"completion_probabilities": listed} if listed else {}


def _picked(whole: Fields, paths: list[str]) -> Fields:
    """All of it, unless there are paths, such as `timings/prompt_n`."""
    found = {}
    for path in paths:
        part: Any = whole
        for key in path.split("/"):
            part = part.get(key) if isinstance(part, dict) else None
        if part is not None:
            found[path] = part
    return found if paths else whole
