"""From a prompt and its options to the engine's requests, for Python, the CLI and the server."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec import structs

from jaxinfer.config import Options, Settings, default_options
from jaxinfer.config.output_types import TypedSchema
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.kv_cache.snapshots import snapshots
from jaxinfer.errors import ConfigError, RequestError
from jaxinfer.frontend import params
from jaxinfer.frontend.prompts import OWN_ADAPTERS, EncodedPrompt, Prompt, PromptEncoder
from jaxinfer.frontend.request_state import Reply, RequestState
from jaxinfer.frontend.shared_grammars import Compile
from jaxinfer.frontend.sharing import with_shared_prefixes
from jaxinfer.frontend.source_prompts import SourceEncoder
from jaxinfer.multimodal.attachments import attached
from jaxinfer.results import Expectation, Logprob
from jaxinfer.runtime.plan import Plan
from jaxinfer.sampling.sampler import LogitsProcessor, Sampler
from jaxinfer.text import harmony
from jaxinfer.text.constraints import Answer, Calls, Constraint
from jaxinfer.text.grammars import Grammars, Matcher
from jaxinfer.text.lines import LineLimits
from jaxinfer.text.logits_processors import GrammarProcessor, ReasoningProcessor, wrap_up
from jaxinfer.text.output import OutputParser
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.template import RENDERERS
from jaxinfer.text.tokenizer import Detokenizer, Tokenizer, added_tokens, token_bytes, token_id
from jaxinfer.text.tools.definitions import read_choice, read_tools
from jaxinfer.text.tools.parser import ToolParser

_SEED_STEP = 0x9E3779B97F4A7C15  # between replies, so that nearby seeds share none


class Processor:
    def __init__(
        self, settings: Settings, plan: Plan, start: Callable[[], Engine], held: ExitStack
    ) -> None:
        """It starts the engine once the settings are known to suit. `held` is to close it."""
        self.settings, self.plan = settings, plan
        if plan.bundle.chat_template:
            RENDERERS.start()
        vocabulary, model = plan.vocabulary, plan.bundle.info.generation
        self.prompts, self.stop_token_ids = prompts_and_stops(settings, plan)
        self.defaults, tokenizer = default_options(settings), self.prompts.tokenizer
        self.grammars = Grammars(tokenizer, vocabulary, model.eos_token_ids) if tokenizer else None
        if self.grammars:
            held.callback(self.grammars.close)
        self.compile_grammar: Compile | None = self.grammars.compile if self.grammars else None

        self.engine = start()
        for modality, its in plan.encoders.adapters.items():
            from jaxinfer.converters.peft import Lora

            self.engine.load_adapter(OWN_ADAPTERS[modality], Lora(its.read(), {}))
        for name, folder in settings.adapters.items():
            self.load_adapter(name, folder)

    @property
    def adapters(self) -> list[str]:
        return list(self.engine.adapters.loaded)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompts.require_tokenizer()

    def load_adapter(self, name: str, folder: Path) -> None:
        from jaxinfer.converters.peft import read_adapter

        self.engine.adapters.vacancy(name)
        lora = read_adapter(folder, self.plan.bundle.info)
        lora.check_rank(folder, self.plan.lora_pool.rank)
        self.engine.load_adapter(name, lora)

    def prepare(self, prompt: Prompt, given: Mapping[str, Any]) -> RequestState:
        return self.prepare_batch([prompt], given)[0]

    def prepare_batch(
        self, prompts: Iterable[Prompt], given: Mapping[str, Any]
    ) -> list[RequestState]:
        return self.together(list(map(self.building(given), prompts)))

    def building(
        self, given: Mapping[str, Any], compile: Compile | None = None
    ) -> Callable[[Prompt], RequestState]:
        """Besides options, `given` may have images, videos and audios for each prompt."""
        rest = dict(given)
        media = [rest.pop(name, None) for name in ("images", "videos", "audios")]
        if any(its is not None for its in media) and rest.get("chat") is False:
            raise RequestError("images, videos and audios need a conversation, not bare text")
        builder = RequestBuilder(self, self.defaults.updated(**rest), compile)
        return lambda prompt: builder.build(attached(prompt, *media))

    def together(self, states: Sequence[RequestState]) -> list[RequestState]:
        """As those of one call, which computes each common prefix once."""
        requests = [request for state in states for request in state.requests]
        each = iter(with_shared_prefixes(requests, self.plan.short_context))
        return [replace(state, requests=[next(each) for _ in state.requests]) for state in states]

    def encode(self, prompt: Prompt, given: Mapping[str, Any]) -> EncodedPrompt:
        """What such a request would begin with, even if it would not fit."""
        options = self.defaults.updated(**given)
        return self.prompts.encode(prompt, options, read_tools(options.tools))

    def tokenize(self, prompt: Prompt, given: Mapping[str, Any]) -> list[int]:
        return self.encode(prompt, given).ids


class RequestBuilder:
    """Makes once what all prompts with these options share: tools, logit biases and a grammar."""

    def __init__(
        self, processor: Processor, options: Options, compile: Compile | None = None
    ) -> None:
        self._parse: Callable[[str], Any] | None = None
        if isinstance(typed := options.json_schema, TypedSchema):
            self._parse, options = typed.parse, structs.replace(options, json_schema=typed.schema)
        elif typed is not None:
            self._parse = json.loads
        self._processor, self._prompts, self._options = processor, processor.prompts, options
        self._model = processor.plan.bundle.info.generation
        self._vocabulary = processor.plan.vocabulary
        self._tools = read_tools(options.tools)
        self._choice = read_choice(options.tool_choice, self._tools)
        self._only_one = self._choice.only_one or not options.parallel_tool_calls
        params.check_token_ids(options, self._vocabulary)
        self._biases = params.logit_biases(options, self._model, self._vocabulary)
        self._matcher: Matcher | None = None
        if constraint := self._constraint():
            self._prompts.require_tokenizer()
            assert processor.compile_grammar
            self._matcher = (compile or processor.compile_grammar)(constraint)

        own = () if options.ignore_eos else self._model.eos_token_ids
        configured = () if options.constraint else processor.stop_token_ids  # would cut it short
        ends = (*options.stop_token_ids, *configured, *own)
        self._ends = frozenset(token for token in ends if 0 <= token < self._vocabulary)

    def build(self, given: Prompt) -> RequestState:
        """Checks everything, so that a bad request starts no work."""
        prompt = self._prompts.encode(given, self._options, self._tools)
        options, model, ends = self._options, self._model, self._ends | prompt.ends
        longest = self._prompts.longest_request(prompt, options.max_tokens != 0)
        length = len(longest.prompt)
        max_tokens = params.reply_limit(options, model, length, length + longest.max_tokens)
        forced_end = params.forced_end(options, model, length, max_tokens)

        is_guided = self._matcher is not None and bool(options.constraint or self._choice.allowed)
        options = params.with_model_defaults(options, model, ends, is_guided=is_guided)
        if self._matcher and not is_guided:  # it only bars calls, and cannot follow beams
            options = structs.replace(options, num_beams=1)
        budget = self._thinking_budget(prompt, options, max_tokens)
        params.check_combination(options, is_guided=is_guided)
        sampling = params.sampling_params(options, model, length)
        sampling = params.with_biases(sampling, self._biases, model, prompt.ids, self._vocabulary)
        interval = self._processor.settings.context_cache.checkpoint_interval
        sampler = Sampler(sampling, longest.prompt, ends)
        beams = params.beam_params(options, ends, model) if max_tokens else None
        request = partial(
            replace,
            longest,
            max_tokens=max_tokens,
            stop_token_ids=ends,
            beams=beams,
            ranks_reply=params.ranked_stage(options),
            scores_from=None if options.prompt_logprobs is None else 0,
            adapter=prompt.adapter_for(options.adapter, self._processor.engine.adapters),
            cache_salt=options.cache_salt,
            snapshots=snapshots(prompt.ids, turn_ends=self._prompts.turn_ends, interval=interval),
        )

        limit = params.limit_name(options, max_tokens, longest.max_tokens)
        replies = self._replies(prompt, options, limit, forced_end, sampling.min_tokens)
        requests = []
        for index in range(1 if beams else len(replies)):
            seed = (sampling.seed + index * _SEED_STEP) % 2**64
            own = sampler.for_reply(seed, self._logits_processor(prompt, budget))
            requests.append(request(sampler=own))
        return RequestState(options, prompt.ids, requests, replies)

    def _constraint(self) -> Constraint | None:
        options, field = self._options, self._options.constraint
        answer = Answer(field, getattr(options, field)) if field else None
        allowed, is_required, _ = self._choice
        names = {tool.name for tool in allowed}
        barred = [tool for tool in self._tools if tool.name not in names]
        binds = answer or is_required or barred or any(tool.is_strict for tool in allowed)
        is_past_grammars = options.ignore_eos or (options.num_beams or 1) > 1
        if not binds or (not allowed and (answer or is_past_grammars)):
            return Constraint(answer) if answer else None
        style = self._prompts.chat.require_style()
        calls = Calls(style, allowed, self._only_one, is_required, barred)
        return Constraint(None if is_required else answer, calls)

    def _thinking_budget(
        self, prompt: EncodedPrompt, options: Options, max_tokens: int
    ) -> int | None:
        tags = self._prompts.tags
        if options.thinking and prompt.starts_turn and not tags:
            raise RequestError(
                "thinking: this model does not reason, or needs model.reasoning_tags"
            )
        if prompt.reasoning in (None, "answer") or options.num_beams != 1 or not tags:
            return None
        if options.thinking is False:
            return 0
        if (budget := options.thinking_budget) and budget < max_tokens:
            ending = wrap_up(self._prompts.require_tokenizer(), tags, self._matcher)
            return max(0, min(budget, max_tokens - len(ending) - 1))
        return budget

    def _logits_processor(
        self, prompt: EncodedPrompt, budget: int | None
    ) -> LogitsProcessor | None:
        matcher, tags = self._matcher and self._matcher.copy(), self._prompts.tags
        if matcher is None and budget is None:
            return None
        if prompt.reasoning and tags:
            tokenizer = self._prompts.require_tokenizer()
            if tags == harmony.TAGS:
                return harmony.HarmonyProcessor(
                    tokenizer, self._vocabulary, budget, matcher, self._ends
                )
            return ReasoningProcessor(
                tokenizer, tags, prompt.reasoning, budget, matcher, self._ends
            )
        return GrammarProcessor(matcher) if matcher else None

    def _replies(
        self,
        prompt: EncodedPrompt,
        options: Options,
        limit: str,
        forced_end: int | None,
        min_tokens: int,
    ) -> list[Reply]:
        if options.stop or options.reasoning_stop:
            self._prompts.require_tokenizer()
        tokenizer, length, scored = self._prompts.tokenizer, len(prompt.ids), list[Logprob]()
        bytes_of = partial(token_bytes, tokenizer) if tokenizer else lambda _: b""

        def reply(index: int) -> Reply:
            parser = self._parser(prompt, options, min_tokens) if tokenizer else None
            return Reply(
                index,
                length,
                self._ends | prompt.ends,
                forced_end,
                Expectation(limit, self._parse),
                options,
                parser,
                bytes_of,
                scored,
            )

        return list(map(reply, range(params.reply_count(options))))

    def _parser(self, prompt: EncodedPrompt, options: Options, min_tokens: int) -> OutputParser:
        prompts = self._prompts
        splitter = tools = None
        markers: Sequence[str] = ()
        if prompt.reasoning and prompts.tags and not options.raw_output:
            trims, markers = not options.constraint, prompts.tags
            splitter = ReasoningSplitter(prompts.tags, prompt.reasoning, trims_answer=trims)
            splitter = harmony.HarmonySplitter() if prompts.tags == harmony.TAGS else splitter
        if self._choice.allowed and not options.raw_output:
            style = prompts.chat.require_style()
            tools = ToolParser(style, self._tools, only_one=self._only_one)
            markers = (*markers, *style.markers)
        tokenizer, context = prompts.require_tokenizer(), prompt.ids
        if options.constraint:  # after a word, the first space that it asks for is not stripped
            context = tokenizer.encode("a")
        elif prompt.starts_turn:
            context = []

        def shows(spelling: str) -> bool:
            return options.raw_output or any(spelling in marker for marker in markers)

        detokenizer = Detokenizer(tokenizer, context, shows)
        stops = options.stop, options.reasoning_stop
        silent = {id: spelling for id, spelling in self._in_stops.items() if not shows(spelling)}
        limits = options.min_indent, options.line_timeout / 1000
        lines = LineLimits(*limits) if any(limits) else None
        return OutputParser(detokenizer, splitter, tools, *stops, min_tokens, silent, lines)

    @cached_property
    def _in_stops(self) -> dict[int, str]:
        """The special tokens that a stop string spells."""
        stops = "\0".join([*self._options.stop, *self._options.reasoning_stop])
        added = added_tokens(self._prompts.require_tokenizer()) if stops else {}
        return {id: t.content for id, t in added.items() if t.special and t.content in stops}


def prompts_and_stops(settings: Settings, plan: Plan) -> tuple[PromptEncoder, tuple[int, ...]]:
    """Refuses the settings that the model's tokenizer and template cannot serve."""
    _check_thinking(settings, prompts := _prompts(settings, plan))
    return prompts, _stop_tokens(settings, prompts)


def _prompts(settings: Settings, plan: Plan) -> PromptEncoder:
    bundle, context = plan.bundle, plan.max_context
    if plan.encoders.source:
        return SourceEncoder(bundle, settings.model, plan.encoders.source.network, context)
    towers = [(its.network.config, its.longest) for its in plan.encoders.towers.values()]
    sizes, media_loader = (plan.vocabulary, context), None
    if towers:
        from jaxinfer.engine.kv_cache.disk import media_secret
        from jaxinfer.multimodal.media_loader import MediaLoader

        secret = media_secret(settings.context_cache)
        media_loader = MediaLoader(towers, settings.media, max(1, context * 3 // 4), secret)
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
