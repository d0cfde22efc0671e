"""The one road from a prompt to the engine, which Python, the CLI and the server all take."""

import logging
import weakref
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from jaxinfer.checkpoint import Bundle
from jaxinfer.config import Settings, default_options, read_options
from jaxinfer.device import Device, find_device
from jaxinfer.engine.loop import Engine
from jaxinfer.engine.scheduler import Limits
from jaxinfer.errors import ConfigError
from jaxinfer.exchange import Exchange, Served
from jaxinfer.runtime.plan import Plan, make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.sources import check_shape, open_model
from jaxinfer.text.grammars import Grammars
from jaxinfer.text.prompts import Prompt, PromptEncoder
from jaxinfer.text.tokenizer import token_id
from jaxinfer.text.tools.definitions import read_tools

log = logging.getLogger(__name__)

_CPU_TOKENS_BESIDE_REPLIES = 64  # enough to be bound by arithmetic, so prefill loses little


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
        """Without `compile_all`, each program is compiled when a request first needs it."""
        self.settings = settings
        self.plan = plan = plan_for(settings)
        vocabulary, model = plan.model.vocabulary, plan.bundle.info.generation
        self.prompts = prompts = PromptEncoder(
            plan.bundle, settings.model, vocabulary, plan.max_context
        )
        self._defaults = default_options(settings)
        _check_thinking(settings, prompts)
        tokenizer = prompts.tokenizer
        grammars = Grammars(tokenizer, vocabulary, model.eos_token_ids) if tokenizer else None
        stops = stop_tokens(settings, prompts)
        self._served = Served(prompts, grammars, model, stops, vocabulary, plan.max_context)

        programs = Programs(plan)
        if compile_all:
            programs.prepare()
        runner = Runner(plan, programs, timed=settings.observability.gpu_timing)
        self.engine = Engine(runner, _limits(settings, plan))
        self.close = weakref.finalize(self, self.engine.close)  # also when dropped, and at exit

    def prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> Exchange:
        return Exchange(self._served, prompt, read_options(given, self._defaults))

    def tokenize(self, prompt: Prompt, given: Mapping[str, Any]) -> list[int]:
        """The ids that such a request would begin with, even if they would not fit."""
        options = read_options(given, self._defaults)
        return self.prompts.encode(prompt, options, read_tools(options.tools)).ids


def stop_tokens(settings: Settings, prompts: PromptEncoder) -> tuple[int, ...]:
    def number_of(token: int | str) -> int:
        if isinstance(token, int):
            return token
        if (number := token_id(prompts.require_tokenizer(), token)) is None:
            raise ConfigError(f"generation.stop_tokens has {token!r}, which is not one token")
        return number

    return tuple(map(number_of, settings.generation.stop_tokens))


def _check_thinking(settings: Settings, prompts: PromptEncoder) -> None:
    generation = settings.generation
    if generation.thinking is False and generation.thinking_budget:
        raise ConfigError("generation.thinking_budget is set, but generation.thinking is false")
    if generation.thinking and not prompts.tags:
        raise ConfigError(
            "generation.thinking: this model does not reason, or needs model.reasoning_tags"
        )


def _limits(settings: Settings, plan: Plan) -> Limits:
    tokens, rows = plan.buckets.max_tokens, plan.buckets.max_rows
    is_slow = plan.device.platform == "cpu" and not settings.engine.prefill_chunk
    beside = min(tokens, rows + _CPU_TOKENS_BESIDE_REPLIES) if is_slow else tokens
    return Limits(rows, tokens, beside, is_static=settings.engine.batching == "static")
