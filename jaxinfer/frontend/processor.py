"""The one road from a prompt to the engine, which Python, the CLI and the server all take."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jaxinfer.config import Settings, default_options, read_options
from jaxinfer.converters.peft import read_adapter
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.kv_cache.snapshots import snapshots
from jaxinfer.errors import ConfigError, ModelError, RequestError
from jaxinfer.frontend.prompts import OWN_ADAPTERS, Encoded, Prompt, PromptEncoder
from jaxinfer.frontend.request_state import PreparedOptions, RequestState, Served
from jaxinfer.frontend.source_prompts import SourceEncoder
from jaxinfer.multimodal.media_loader import MediaLoader
from jaxinfer.runtime.lora_pool import own_adapter
from jaxinfer.runtime.plan import Plan
from jaxinfer.text.grammars import Grammars
from jaxinfer.text.template import RENDERERS
from jaxinfer.text.tokenizer import Tokenizer, token_id
from jaxinfer.text.tools.definitions import read_tools


class Processor:
    def __init__(
        self, settings: Settings, plan: Plan, start: Callable[[], Engine], held: ExitStack
    ) -> None:
        """It starts the engine once the settings are known to suit. `held` is to close it."""
        self.settings, self.plan = settings, plan
        vocabulary, model = plan.model.vocabulary, plan.bundle.info.generation
        prompts, stops = prompts_and_stops(settings, plan)
        self.prompts, self._defaults = prompts, default_options(settings)
        tokenizer = prompts.tokenizer
        grammars = Grammars(tokenizer, vocabulary, model.eos_token_ids) if tokenizer else None
        if grammars:
            held.callback(grammars.close)
        if plan.bundle.chat_template:
            RENDERERS.start()

        self.engine = start()
        interval = settings.context_cache.checkpoint_interval
        kept = partial(snapshots, turn_ends=prompts.turn_ends, interval=interval)
        sizes = vocabulary, plan.max_context
        self._served = Served(prompts, grammars, model, stops, *sizes, self.engine.adapters, kept)
        for sense, its in plan.encoders.adapters.items():
            self.engine.load_adapter(OWN_ADAPTERS[sense], own_adapter(its), {})
        for name, folder in settings.adapters.items():
            self.load_adapter(name, folder)

    @property
    def adapters(self) -> list[str]:
        return list(self.engine.adapters.loaded)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompts.require_tokenizer()

    def load_adapter(self, name: str, folder: Path) -> None:
        if not (isinstance(name, str) and name):
            raise RequestError("an adapter's name must be a string, and not empty")
        self.engine.adapters.vacancy(name)
        plan = self.plan
        weights, towers = read_adapter(folder, plan.bundle.info)
        if (
            rank := max((len(down) for down, _ in weights.values()), default=0)
        ) > plan.lora_pool.rank:
            raise ModelError(
                f"{folder} has rank {rank}, but engine.max_adapter_rank is {plan.lora_pool.rank}"
            )
        self.engine.load_adapter(name, weights, towers)

    def prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> RequestState:
        return RequestState(self.prepare_options(given), prompt)

    def prepare_options(self, given: Mapping[str, Any]) -> PreparedOptions:
        """For several prompts, each of which then makes an `RequestState` of them."""
        return PreparedOptions(self._served, read_options(given, self._defaults))

    def encode(self, prompt: Prompt, given: Mapping[str, Any]) -> Encoded:
        """What such a request would begin with, even if it would not fit."""
        options = read_options(given, self._defaults)
        return self.prompts.encode(prompt, options, read_tools(options.tools))

    def tokenize(self, prompt: Prompt, given: Mapping[str, Any]) -> list[int]:
        return self.encode(prompt, given).ids


def prompts_and_stops(settings: Settings, plan: Plan) -> tuple[PromptEncoder, tuple[int, ...]]:
    """Refuses the settings that the model's tokenizer and template cannot serve."""
    _check_thinking(settings, prompts := _prompts(settings, plan))
    return prompts, _stop_tokens(settings, prompts)


def _prompts(settings: Settings, plan: Plan) -> PromptEncoder:
    bundle, context = plan.bundle, plan.max_context
    if plan.encoders.source:
        return SourceEncoder(bundle, settings.model, plan.encoders.source.network, context)
    towers = [(its.network.config, its.longest) for its in plan.encoders.towers.values()]
    media_loader = MediaLoader(towers, settings.media, max(1, context * 3 // 4)) if towers else None
    sizes = plan.model.vocabulary, context
    return PromptEncoder(
        bundle, settings.model, *sizes, media_loader, plan.encoders.adapters.keys()
    )


def _stop_tokens(settings: Settings, prompts: PromptEncoder) -> tuple[int, ...]:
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
