"""One prompt and its replies: a request's options, turned into work for the engine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from jaxinfer.checkpoint import GenerationDefaults
from jaxinfer.config import Options
from jaxinfer.engine.adapters import Slots
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.request import Request
from jaxinfer.errors import RequestError
from jaxinfer.frontend.params import (
    beam_params,
    check_combination,
    check_token_ids,
    forced_end,
    logit_biases,
    reply_limit,
    sampling_params,
    with_biases,
    with_model_defaults,
)
from jaxinfer.frontend.prompts import Prompt, PromptEncoder
from jaxinfer.frontend.reply import Reply, Sink
from jaxinfer.results import Logprob
from jaxinfer.sampling.sampler import LogitsProcessor, Sampler
from jaxinfer.text.constraints import Answer, Calls, Constraint
from jaxinfer.text.grammars import Grammars, Matcher
from jaxinfer.text.logits_processors import GrammarProcessor, ReasoningProcessor, wrap_up
from jaxinfer.text.output import OutputParser
from jaxinfer.text.reasoning import ReasoningSplitter
from jaxinfer.text.tokenizer import Detokenizer, added_tokens, token_bytes
from jaxinfer.text.tools.definitions import demanded, read_tools
from jaxinfer.text.tools.parser import ToolParser

_SEED_STEP = 0x9E3779B97F4A7C15  # between replies, so that nearby seeds share none


@dataclass(frozen=True)
class Served:
    """What a request needs to know of the model."""

    prompts: PromptEncoder
    grammars: Grammars | None
    defaults: GenerationDefaults
    stop_token_ids: tuple[int, ...]  # besides its own
    vocabulary: int
    max_context: int
    adapters: Slots
    snapshots: Callable[[Sequence[int]], list[int]]  # of a prompt


class PreparedOptions:
    """What a request's options give whatever the prompt, made once for all of its prompts."""

    def __init__(self, model: Served, options: Options) -> None:
        self.model, self.options = model, options
        self.tools = read_tools(options.tools)
        check_token_ids(options, model.vocabulary)
        self.biases = logit_biases(options, model.defaults, model.vocabulary)
        self.matcher: Matcher | None = None
        if constraint := self._constraint():
            model.prompts.require_tokenizer()
            assert model.grammars
            self.matcher = model.grammars.compile(constraint)

    @cached_property
    def in_stops(self) -> dict[int, str]:
        """The special tokens that a stop string spells."""
        stops = "\0".join([*self.options.stop, *self.options.reasoning_stop])
        added = added_tokens(self.model.prompts.require_tokenizer()) if stops else {}
        return {id: t.content for id, t in added.items() if t.special and t.content in stops}

    def _constraint(self) -> Constraint | None:
        options, field = self.options, self.options.constraint
        answer = Answer(field, getattr(options, field)) if field else None
        required = demanded(options.tool_choice, self.tools)
        offered = self.tools if options.tool_choice != "none" else []
        if not (answer or required or any(tool.is_strict for tool in offered)):
            return None
        if not offered:
            return Constraint(answer)
        style, only_one = self.model.prompts.chat.require_style(), not options.parallel_tool_calls
        if required:
            only_one |= options.tool_choice != "required"
            return Constraint(calls=Calls(style, required, only_one, are_required=True))
        return Constraint(answer, Calls(style, offered, only_one, are_required=False))


class RequestState:
    """Making one checks and prepares everything, so that a bad request starts no work."""

    def __init__(self, prepared: PreparedOptions, prompt: Prompt) -> None:
        self._model, self.options = model, options = prepared.model, prepared.options
        self._prepared, self._tools, self._matcher = prepared, prepared.tools, prepared.matcher
        self._prompt = model.prompts.encode(prompt, options, self._tools)
        self.prompt = self._prompt.ids
        self._posed = ids, _, context = model.prompts.pose(self._prompt, options.max_tokens != 0)
        self.max_tokens = reply_limit(options, model.defaults, len(ids), context)
        self._forced_end = forced_end(options, model.defaults, len(ids), self.max_tokens)
        own = () if options.ignore_eos else model.defaults.eos_token_ids
        configured = () if options.constraint else model.stop_token_ids  # they would cut it short
        ends = (*options.stop_token_ids, *configured, *own)
        self._ends = frozenset(token for token in ends if 0 <= token < model.vocabulary)

        is_guided, defaults = self._matcher is not None, model.defaults
        options = self.options = with_model_defaults(
            options, defaults, self._ends, is_guided=is_guided
        )
        self._budget = self._thinking_budget()
        check_combination(options, is_guided=is_guided)
        sampling = sampling_params(options, defaults, len(ids))
        self._sampling = with_biases(
            sampling, prepared.biases, defaults, self.prompt, model.vocabulary
        )
        self._chooser = Sampler(self._sampling, ids, self._ends)
        self._beams = beam_params(options, self._ends, defaults) if self.max_tokens else None
        self._adapter = self._prompt.adapter_for(options.adapter, model.adapters)
        self._snapshots = model.snapshots(self.prompt)
        count = max(options.n, options.num_return_sequences)
        self._scored: list[Logprob] = []
        self.replies = [self._reply(index) for index in range(count)]
        self._requests = [self._request(index) for index in range(1 if self._beams else count)]

    def start(self, engine: Engine, sink: Sink) -> Callable[[], None]:
        """Returns a function that cancels whatever still runs."""
        listeners = [partial(reply.feed, sink) for reply in self.replies]
        groups = [listeners] if self._beams else [[listener] for listener in listeners]
        with ExitStack() as cancellations:
            for request, group in zip(self._requests, groups, strict=True):
                cancellations.callback(engine.submit(request, *group))
            return cancellations.pop_all().close

    def _request(self, index: int) -> Request:
        seed = (self._sampling.seed + index * _SEED_STEP) % 2**64
        return Request(
            self._posed.ids,
            self.max_tokens,
            self._chooser.for_reply(seed, self._guide()),
            self._ends,
            self._beams,
            ranks_reply=self.options.alternatives is not None,
            scores_from=None if self.options.prompt_logprobs is None else 0,
            adapter=self._adapter,
            cache_salt=self.options.cache_salt,
            snapshots=self._snapshots,
            encoder_inputs=self._posed.encoder_inputs,
        )

    def _thinking_budget(self) -> int | None:
        options, prompts = self.options, self._model.prompts
        if options.thinking and self._prompt.starts_turn and not prompts.tags:
            raise RequestError(
                "thinking: this model does not reason, or needs model.reasoning_tags"
            )
        if self._prompt.reasoning in (None, "answer") or options.num_beams != 1 or not prompts.tags:
            return None
        if options.thinking is False:
            return 0
        if (budget := options.thinking_budget) and budget < self.max_tokens:
            ending = wrap_up(prompts.require_tokenizer(), prompts.tags, self._matcher)
            return max(0, min(budget, self.max_tokens - len(ending) - 1))
        return budget

    def _guide(self) -> LogitsProcessor | None:
        matcher, prompts = self._matcher and self._matcher.copy(), self._model.prompts
        if matcher is None and self._budget is None:
            return None
        if (state := self._prompt.reasoning) and prompts.tags:
            tokenizer = prompts.require_tokenizer()
            return ReasoningProcessor(
                tokenizer, prompts.tags, state, self._budget, matcher, self._ends
            )
        return GrammarProcessor(matcher) if matcher else None

    def _reply(self, index: int) -> Reply:
        options, tokenizer = self.options, self._model.prompts.tokenizer
        if options.stop or options.reasoning_stop:
            self._model.prompts.require_tokenizer()
        bytes_of = partial(token_bytes, tokenizer) if tokenizer else lambda _: b""
        parser = self._parser() if tokenizer else None
        length = len(self.prompt)
        return Reply(
            index, length, self._ends, self._forced_end, options, parser, bytes_of, self._scored
        )

    def _parser(self) -> OutputParser:
        options, prompts = self.options, self._model.prompts
        splitter = tools = None
        markers: Sequence[str] = ()
        if self._prompt.reasoning and prompts.tags and not options.raw_output:
            trims, markers = not options.constraint, prompts.tags
            splitter = ReasoningSplitter(prompts.tags, self._prompt.reasoning, trims_answer=trims)
        if self._tools and options.tool_choice != "none" and not options.raw_output:
            style = prompts.chat.require_style()
            tools = ToolParser(style, self._tools, only_one=not options.parallel_tool_calls)
            markers = (*markers, *style.markers)
        tokenizer, context = prompts.require_tokenizer(), self.prompt
        if options.constraint:  # after a word, the first space that it asks for is not stripped
            context = tokenizer.encode("a")
        elif self._prompt.starts_turn:
            context = []

        def shows(spelling: str) -> bool:
            return options.raw_output or any(spelling in marker for marker in markers)

        detokenizer = Detokenizer(tokenizer, context, shows)
        stops = options.stop, options.reasoning_stop
        silent = {
            id: spelling for id, spelling in self._prepared.in_stops.items() if not shows(spelling)
        }
        return OutputParser(detokenizer, splitter, tools, *stops, self._sampling.min_tokens, silent)
