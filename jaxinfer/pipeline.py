"""The one road from a prompt to the engine, which Python, the CLI and the server all take."""

import logging
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from jaxinfer.checkpoint import Bundle, GenerationDefaults
from jaxinfer.config import Options, Settings, default_options, read_options
from jaxinfer.decoding.params import SamplingParams
from jaxinfer.device import Device, find_device
from jaxinfer.engine.loop import Engine
from jaxinfer.engine.request import Request
from jaxinfer.errors import ConfigError, ContextLengthError
from jaxinfer.reply import Reply
from jaxinfer.runtime.plan import Plan, make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.sources import check_shape, open_model
from jaxinfer.text.prompts import Prompt, PromptEncoder, is_conversation
from jaxinfer.text.reasoning import ReasoningSplitter, opens_reasoning
from jaxinfer.text.tokenizer import Detokenizer, token_id

log = logging.getLogger(__name__)

T = TypeVar("T")


def plan_for(
    settings: Settings, bundle: Bundle | None = None, device: Device | None = None
) -> Plan:
    engine, device = settings.engine, device or find_device(settings.engine.device)
    bundle = bundle or open_model(settings.model)
    check_shape(bundle, settings.model.expect, settings.model.card)
    headroom = max(engine.memory_headroom, int((1 - engine.memory_share) * device.memory))
    plan = make_plan(bundle, replace(engine, memory_headroom=headroom), device)
    log.info("%s", plan.describe())
    return plan


class Pipeline:
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        """Without `compile_all`, each bucket is compiled when a request first needs it."""
        self.settings = settings
        self.plan = plan = plan_for(settings)
        self.prompts = PromptEncoder(
            plan.bundle, settings.model, plan.model.vocabulary, plan.max_context
        )
        self._defaults = default_options(settings)
        self._stops = stop_tokens(settings, self.prompts)
        _warn_of_unapplied(plan.bundle.info.generation)
        programs = Programs(plan)
        if compile_all:
            programs.prepare()
        self.engine = Engine(Runner(plan, programs, timed=settings.observability.gpu_timing))
        self.close = weakref.finalize(self, self.engine.close)  # also when dropped, and at exit

    def prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> Reply:
        """Checks and encodes a request. Submit `reply.request`, and feed the reply its events."""
        options = read_options(given, self._defaults)
        ids = self.prompts.encode(prompt, chat=options.chat, reply_tokens=1)
        room = self.plan.max_context - len(ids)
        model = self.plan.bundle.info.generation
        ends = () if options.ignore_eos else model.eos_token_ids
        limit = options.max_tokens or _default_limit(model, len(ids)) or room
        stops = frozenset(options.stop_token_ids + self._stops + ends)
        request = Request(ids, min(limit, room), _sampling(options, model), stops)

        if (tokenizer := self.prompts.tokenizer) is None:
            return Reply(request, None)
        context = () if is_conversation(prompt, options.chat) else ids
        if (tags := self.settings.model.reasoning_tags) is None:
            return Reply(request, Detokenizer(tokenizer, context))
        is_open = opens_reasoning(tokenizer.decode(ids[-32:]), tags)
        splitter = ReasoningSplitter(tags, is_open=is_open)
        return Reply(request, Detokenizer(tokenizer, context, shown=tags), splitter)


def stop_tokens(settings: Settings, prompts: PromptEncoder) -> tuple[int, ...]:
    def number_of(token: int | str) -> int:
        if isinstance(token, int):
            return token
        if (number := token_id(prompts.require_tokenizer(), token)) is None:
            raise ConfigError(f"generation.stop_tokens has {token!r}, which is not one token")
        return number

    return tuple(map(number_of, settings.generation.stop_tokens))


def _default_limit(model: GenerationDefaults, prompt_tokens: int) -> int | None:
    if model.max_length and prompt_tokens >= model.max_length:
        raise ContextLengthError(
            f"the prompt has {prompt_tokens} tokens, and the model's max_length is "
            f"{model.max_length}: give max_tokens to go past it"
        )
    return model.max_length and model.max_length - prompt_tokens


def _sampling(options: Options, model: GenerationDefaults) -> SamplingParams:
    # Asking a greedy model for top-k or top-p can only mean that it should sample.
    wants_sampling = (options.top_k or 0) > 0 or options.top_p not in (None, 1)
    return SamplingParams(
        temperature=_first(options.temperature, model.temperature, default=float(wants_sampling)),
        top_k=max(0, _first(options.top_k, model.top_k, default=0)),
        top_p=_first(options.top_p, model.top_p, default=1.0),
        seed=_first(options.seed, default=secrets.randbits(64)),
    )


def _first(*values: T | None, default: T) -> T:
    return next((value for value in values if value is not None), default)


def _warn_of_unapplied(model: GenerationDefaults) -> None:
    for name, neutral in [
        ("min_p", 0),
        ("repetition_penalty", 1),
        ("no_repeat_ngram_size", 0),
        ("min_length", 0),
    ]:
        if (value := getattr(model, name)) not in (None, neutral):
            log.warning("The model recommends %s = %s, which is not supported yet", name, value)
