"""All that the engine knows of speculative decoding: when to draft, and verifying the drafts."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

from jaxinfer.runtime.chunks import STEP_DRAFTS, Chunk
from jaxinfer.runtime.executor import Executor
from jaxinfer.runtime.plan import Plan
from jaxinfer.sampling.metadata import SamplerOutput, SamplingMetadata
from jaxinfer.spec_decode.proposers import Acceptance, DrafterProposer, NgramProposer, Proposer

_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.15, 0.01  # of one more token in a step, as a share of it


class DraftingExecutor(Executor, Protocol):
    def drafts(self) -> list[list[int]]:
        """Of each chunk in the latest pass. It waits for a drafter, but not for the pass."""

    def commit(self, counts: Sequence[int]) -> None:
        """Must follow a step with drafts, to say how many of each chunk's were accepted."""


class Reader(Protocol):
    """Says what it wants of each row of a chunk's logits, and is then given that."""

    def metadata(self, sequence: Any, position: int) -> SamplingMetadata | None: ...
    def take(self, sequence: Any, position: int, output: SamplerOutput) -> None: ...


class Job(Reader, Protocol):
    drafted: int
    accepted: int

    @property
    def forces(self) -> bool:
        """Whether it may have `forced_tokens` once its next token is known."""

    def forced_tokens(self) -> Sequence[int]: ...

    def metadata_along(self, drafts: Sequence[int]) -> list[SamplingMetadata]:
        """For the next token, and for those after each draft as far as it could be accepted."""


class Replying(Protocol):
    """The engine's sequence."""

    owner: Any  # its job
    tokens: list[int]

    @property
    def is_read(self) -> bool:
        """Whether the host knows its newest token."""

    def confirm(self) -> None: ...


Planned = Sequence[tuple[Replying, Chunk]]


class Speculator:
    """As it stands, it drafts nothing. The engine calls these in turn, for each step."""

    drafted = accepted = 0  # tokens, since the start

    def awaits(self, replying: Iterable[Replying]) -> bool:
        """Whether the running step must be read before another is planned."""
        return False

    def propose(self, replying: Iterable[Replying]) -> dict[Any, list[int]]:
        """Tokens to run after each sequence's newest."""
        return {}

    def readers(self, executor: Executor, planned: Planned) -> list[Reader]:
        """For each chunk, once its forward pass is launched."""
        return [sequence.owner for sequence, _ in planned]

    def settle(self, executor: Executor, planned: Planned) -> None:
        """Once the readers have had their results."""


def speculator_for(plan: Plan) -> Speculator:
    if not (most := plan.speculation.tokens):
        return Speculator()
    has_drafter = bool(plan.speculation.networks)
    proposer = DrafterProposer(plan.buckets.max_logits) if has_drafter else NgramProposer()
    cost = _CPU_TOKEN_COST if plan.device.platform == "cpu" else _GPU_TOKEN_COST
    return DraftingSpeculator(proposer, most, cost)


class DraftingSpeculator(Speculator):
    def __init__(self, proposer: Proposer, most: int, token_cost: float) -> None:
        """One more token makes a step longer by `token_cost`, as a share of a step of one."""
        self._proposer, self._most, self._token_cost = proposer, most, token_cost
        self._records = WeakKeyDictionary[Replying, Acceptance]()
        self._verifiers: dict[Replying, _Verifier] = {}  # of the running step
        self._forced = set[Replying]()  # whose drafts in it are certain, and so go on no record

    def awaits(self, replying: Iterable[Replying]) -> bool:
        replying = list(replying)
        if self._verifiers or any(map(self._is_forcing, replying)):
            return True
        return any(map(self._proposer.is_promising, self._counts(replying)))

    def propose(self, replying: Iterable[Replying]) -> dict[Any, list[int]]:
        replying, proposed, earlier, self._forced = list(replying), {}, 0, set()
        counts = self._counts(replying)
        for sequence in (sequence for sequence in replying if sequence.is_read):
            room = min(self._most, STEP_DRAFTS - earlier)
            drafts = list(
                sequence.owner.forced_tokens()[:room] if self._is_forcing(sequence) else ()
            )
            if drafts:
                self._forced.add(sequence)
            elif count := min(room, counts.get(sequence, 0)):
                drafts = self._proposer.drafts(sequence, count, earlier)
            if drafts:
                proposed[sequence], earlier = drafts, earlier + len(drafts)
        return proposed

    def readers(self, executor: Executor, planned: Planned) -> list[Reader]:
        if any(chunk.drafts for _, chunk in planned):
            each = zip(planned, cast(DraftingExecutor, executor).drafts(), strict=True)
            self._verifiers = {
                s: _Verifier(s.owner, c.position, its) for (s, c), its in each if its
            }
        return [self._verifiers.get(sequence, sequence.owner) for sequence, _ in planned]

    def settle(self, executor: Executor, planned: Planned) -> None:
        verifiers, self._verifiers, counts = self._verifiers, {}, []
        for sequence, _ in planned:
            its = verifiers.get(sequence)
            drafted, accepted, confirmed = its.tally() if its else (0, 0, 0)
            if sequence not in self._forced:
                self._record(sequence).add(drafted, accepted)
            self.drafted, self.accepted = self.drafted + drafted, self.accepted + accepted
            counts.append(confirmed)
        if verifiers:
            cast(DraftingExecutor, executor).commit(counts)

    def _record(self, sequence: Replying) -> Acceptance:
        return self._records.setdefault(sequence, Acceptance())

    def _is_forcing(self, sequence: Replying) -> bool:
        return self._proposer.is_on_host and sequence.owner.forces

    def _counts(self, replying: Sequence[Replying]) -> dict[Replying, int]:
        """A guess must yield more for its time than the batch does without it."""
        if not (rows := len(replying)) or not (most := min(self._most, STEP_DRAFTS // rows)):
            return {}
        cost = self._token_cost
        least = max(self._proposer.least_chance, cost * rows / (1 + cost * (rows - 1)))
        return {s: count for s in replying if (count := self._record(s).count(most, least))}


class _Verifier:
    """Hands its job each result, for as long as the one before it was the draft in its place."""

    def __init__(self, job: Job, first: int, drafts: list[int]) -> None:
        self._job, self._first, self._drafts = job, first, drafts
        self._metadata: list[SamplingMetadata] = []
        self._taken = self._accepted = 0

    def metadata(self, sequence: Replying, position: int) -> SamplingMetadata | None:
        if not (n := position - self._first):
            self._metadata = self._job.metadata_along(self._drafts)
        return self._metadata[n] if n < len(self._metadata) else None

    def take(self, sequence: Replying, position: int, output: SamplerOutput) -> None:
        job, drafts = self._job, self._drafts
        if (n := position - self._first) > self._accepted or n >= len(self._metadata):
            return
        if n:
            sequence.confirm()
        else:
            job.drafted += len(drafts)
        is_guessed = n < len(drafts) and output.token == drafts[n]
        self._taken, self._accepted = n + 1, self._accepted + is_guessed
        job.accepted += is_guessed
        job.take(sequence, len(sequence.tokens) - 1, output)

    def tally(self) -> tuple[int, int, int]:
        """The drafts that were tried, those that were right, and those that the cache keeps."""
        return len(self._drafts) * bool(self._taken), self._accepted, max(0, self._taken - 1)
