"""A request in progress: what it wants of each row of logits, and what it makes of the result."""

import math
import time
from collections.abc import Sequence as Many
from dataclasses import replace
from itertools import takewhile

from jaxinfer.engine.request import (
    Event,
    Finished,
    FinishReason,
    Listener,
    Request,
    Scored,
    Started,
    Token,
)
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.errors import EngineError
from jaxinfer.ops.sampling import NOT_FINITE, SamplingRow
from jaxinfer.results import Timings
from jaxinfer.sampling.beams import SEARCHES
from jaxinfer.sampling.metadata import SamplerOutput, SamplingMetadata, TopLogprobs
from jaxinfer.sampling.sampler import Sampler


class Job:
    """Any error that a method raises fails this request alone."""

    def __init__(self, request: Request, listeners: Many[Listener], scheduler: Scheduler) -> None:
        self.request, self.listeners, self.scheduler = request, listeners, scheduler
        self.sequences: list[Sequence] = []
        self.is_over = False  # any thread may set this, and no listener hears more
        self.generated = self.num_cached_tokens = self.drafted = self.accepted = 0
        self._submitted, self._started, self._first_output = time.perf_counter(), 0.0, 0.0

    def enter(self) -> None:
        """Gives the scheduler its first sequence."""
        raise NotImplementedError

    def metadata(self, sequence: Sequence, position: int) -> SamplingMetadata:
        raise NotImplementedError

    def pause(self) -> None:
        """After `NotReady`. It takes no part in a step until it is resumed."""
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError

    def _take(self, sequence: Sequence, position: int, output: SamplerOutput) -> None:
        raise NotImplementedError

    def _queue(self, final_length: int | None) -> Sequence:
        request, lead = self.request, self.request.encoder_inputs.lead
        snapshots = sorted({*request.snapshots, *(prefix.length for prefix in request.shared)})
        sequence = Sequence(
            self,
            tokens=[*lead, *request.prompt],
            next_logits=len(lead) + request.first_logits,
            final_length=final_length and len(lead) + final_length,
            scope=request.scope,
            snapshots=[len(lead)] if lead else snapshots,
            adapter=request.adapter.slot if request.adapter else -1,
            encoder_inputs=request.encoder_inputs,
            shared=request.shared,
            is_blind=request.sampler.is_blind,
            keeps_hidden_states=request.keeps == "hidden_states",
        )
        self.sequences = [sequence]
        self.scheduler.add(sequence)
        return sequence

    def start(self, sequence: Sequence) -> None:
        if not self._started:
            self._started = time.perf_counter()
            self.num_cached_tokens = sequence.encoder_inputs.reusable(
                sequence.num_cached_tokens or 0
            )
            self.tell_all(Started(self.num_cached_tokens))

    def take(self, sequence: Sequence, position: int, output: SamplerOutput) -> None:
        if output.token == NOT_FINITE or (output.ranking and math.isnan(output.ranking.chosen)):
            raise EngineError("the model gave logits that are not finite")
        if position + 1 == len(self.request.prompt):
            self._first_output = time.perf_counter()
        self._take(sequence, position, output)

    def leave(self) -> None:
        self.is_over = True
        self.request.sampler.close()
        while self.sequences:
            self.scheduler.remove(self.sequences.pop())

    def tell_all(self, event: Event) -> None:
        for listener in self.listeners:
            self._tell(listener, event)

    def _tell(self, listener: Listener, event: Event) -> bool:
        return not self.is_over and bool(listener(event))

    def _finished(self, reason: FinishReason, logprob: float) -> Finished:
        queued, prefill = self._started - self._submitted, self._first_output - self._started
        decode = time.perf_counter() - self._first_output
        timings = Timings(queued, prefill, decode, self.drafted, self.accepted)
        return Finished(reason, timings, logprob)


class Generation(Job):
    """One sequence, which may first score its prompt.

    Once it has been paused, each token is withheld until the sampler is ready for the next.
    """

    _logprob = 0.0
    _withheld: int | None = None

    def enter(self) -> None:
        self._scores: list[SamplerOutput] = []  # as far as they are of a shared prefix
        self._queue(len(self.request.prompt) + max(1, self.request.max_tokens))

    def metadata(self, sequence: Sequence, position: int) -> SamplingMetadata:
        request = self.request
        is_known = position + 1 < len(request.prompt)
        if is_known and request.keeps in (None, "attention"):
            following = SamplingRow(forced=request.prompt[position + 1])
            return SamplingMetadata(following, ranked="before", keeps=request.keeps)
        if request.keeps:
            return SamplingMetadata(SamplingRow(forced=0), keeps=request.keeps)
        return self._ranked(request.sampler.metadata(ahead=max(0, len(sequence.unread) - 1)))

    def metadata_along(self, drafts: Many[int]) -> list[SamplingMetadata]:
        going_on = takewhile(lambda token: token not in self.request.stop_token_ids, drafts)
        return list(map(self._ranked, self.request.sampler.metadata_along(list(going_on))))

    @property
    def forces(self) -> bool:
        return self.request.sampler.forces

    def forced_tokens(self) -> Many[int]:
        return self.request.sampler.forced_tokens()

    def pause(self) -> None:
        if self._withheld is None:
            self._withheld = self.scheduler.withhold(*self.sequences)

    def resume(self) -> None:
        assert self._withheld is not None
        self.request.sampler.metadata()
        self.sequences[0].tokens.append(self._withheld)

    def _ranked(self, meta: SamplingMetadata) -> SamplingMetadata:
        return replace(meta, ranked=stage) if (stage := self.request.ranks_reply) else meta

    def _take(self, sequence: Sequence, position: int, output: SamplerOutput) -> None:
        request, (listener,) = self.request, self.listeners
        is_known = position + 1 < len(request.prompt)
        if request.shared and request.scores_from is not None:
            self._share(position - request.scores_from, output)
        if is_known or request.keeps:
            self._tell(listener, Scored(output))
        if is_known:
            return
        if not request.max_tokens:
            return self._finish("length")
        token, ranking, _ = output
        if self._withheld is None:
            sequence.read(token)
        self.generated += 1
        if ranking:
            self._logprob += ranking.chosen
        if self._tell(listener, Token(token, ranking)) or token in request.stop_token_ids:
            self._finish("stop")
        elif self.generated == request.max_tokens:
            self._finish("length")
        else:
            request.sampler.accept(token)
            if self._withheld is not None:
                self._withheld = token
                self.resume()

    def _share(self, earlier: int, output: SamplerOutput) -> None:
        """Takes the scores that it has skipped from its prefixes, and gives them its own."""
        request, scores = self.request, self._scores
        if earlier > request.shared[-1].length - request.first_logits:
            return
        for prefix in request.shared:
            for skipped in (prefix.scores or [])[len(scores) : earlier]:
                scores.append(skipped)
                self.tell_all(Scored(skipped))
        scores.append(output)
        for prefix in request.shared:
            if prefix.length == request.first_logits + len(scores):
                prefix.scores = scores.copy()

    def _finish(self, reason: FinishReason) -> None:
        self.tell_all(self._finished(reason, self._logprob))
        for sequence in self.sequences:  # so that its context is kept, even if it was paused
            sequence.final_length = sequence.length
        self.leave()


class Beams(Job):
    """A sequence for each beam, on shared pages. Each listener hears one result, at the end."""

    def enter(self) -> None:
        request, length = self.request, len(self.request.prompt)
        assert request.beams
        search = SEARCHES[request.beams.scoring]
        self._search = search(request.beams, length, request.max_tokens, request.stop_token_ids)
        self._samplers: dict[Sequence, Sampler] = {self._queue(None): request.sampler}
        self._rankings: dict[Sequence, TopLogprobs] = {}

    def metadata(self, sequence: Sequence, position: int) -> SamplingMetadata:
        meta, edits_logprobs = self._samplers[sequence].metadata(), self._search.edits_logprobs
        return replace(
            meta, draw=SamplingRow(forced=0), ranked="after", edits_logprobs=edits_logprobs
        )

    def _take(self, sequence: Sequence, position: int, output: SamplerOutput) -> None:
        assert output.ranking
        self._rankings[sequence] = output.ranking
        if len(self._rankings) == len(self.sequences):
            self._search.advance([self._rankings.pop(s) for s in self.sequences])
            self.generated += 1
            self._branch()
            if not self.sequences:
                self._report()

    def _branch(self) -> None:
        parents, samplers = self.sequences, self._samplers
        self.sequences, self._samplers = [], {}
        for beam in self._search.beams:
            child = self.scheduler.fork(parents[beam.parent])
            child.tokens.append(beam.tokens[-1])
            self.sequences.append(child)
            self._samplers[child] = samplers[parents[beam.parent]].fork()
            self._samplers[child].accept(beam.tokens[-1])
        for parent in parents:
            self.scheduler.remove(parent)

    def _report(self) -> None:
        if len(best := self._search.best()) < len(self.listeners):
            raise EngineError(f"the search found only {len(best)} sequences")
        for listener, (tokens, logprob, _) in zip(self.listeners, best, strict=False):
            is_stopped = any(self._tell(listener, Token(token)) for token in tokens)
            is_stopped |= tokens[-1] in self.request.stop_token_ids
            self._tell(listener, self._finished("stop" if is_stopped else "length", logprob))
        self.leave()
