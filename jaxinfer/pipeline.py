"""The one road from a prompt to the engine, which Python, the CLI and the server all take."""

import logging
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from jaxinfer.checkpoint import GenerationDefaults
from jaxinfer.config import Options, Settings, default_options, read_options
from jaxinfer.decoding.params import SamplingParams
from jaxinfer.device import find_device
from jaxinfer.engine.loop import Engine
from jaxinfer.engine.request import Request
from jaxinfer.reply import Reply
from jaxinfer.runtime.plan import Plan, make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.sources import open_model
from jaxinfer.text.prompts import Prompt, PromptEncoder, is_conversation
from jaxinfer.text.tokenizer import Detokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")


def plan_for(settings: Settings) -> Plan:
    device = find_device(settings.engine.device)
    plan = make_plan(open_model(settings.model), settings.engine, device)
    log.info("%s", plan.describe())
    return plan


class Pipeline:
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        """Without `compile_all`, each bucket is compiled when a request first needs it."""
        self.settings = settings
        self.plan = plan = plan_for(settings)
        self.prompts = PromptEncoder(
            plan.bundle, settings.model.chat_template, plan.model.vocabulary, plan.max_context
        )
        self._defaults = default_options(settings)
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
        stops = options.stop_token_ids + (() if options.ignore_eos else model.eos_token_ids)
        request = Request(
            ids, min(options.max_tokens or room, room), _sampling(options, model), frozenset(stops)
        )
        tokenizer = self.prompts.tokenizer
        context = () if is_conversation(prompt, options.chat) else ids
        return Reply(request, Detokenizer(tokenizer, context) if tokenizer else None)


def _sampling(options: Options, model: GenerationDefaults) -> SamplingParams:
    # Asking a greedy model for top-k or top-p can only mean that it should sample.
    wants_sampling = options.top_k is not None or options.top_p is not None
    return SamplingParams(
        temperature=_first(options.temperature, model.temperature, default=float(wants_sampling)),
        top_k=max(0, _first(options.top_k, model.top_k, default=0)),
        top_p=_first(options.top_p, model.top_p, default=1.0),
        seed=_first(options.seed, default=secrets.randbits(64)),
    )


def _first(*values: T | None, default: T) -> T:
    return next((value for value in values if value is not None), default)


def _warn_of_unapplied(model: GenerationDefaults) -> None:
    for name, neutral in [("min_p", 0), ("repetition_penalty", 1)]:
        if (value := getattr(model, name)) not in (None, neutral):
            log.warning("The model recommends %s = %s, which is not supported yet", name, value)
