"""A replica in other processes, as the engine sees it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxinfer.distributed.messages import Commit, Drafted, Forward, Sample, Sampled, WriteAdapter
from jaxinfer.distributed.worker_group import WorkerGroup
from jaxinfer.errors import RequestError
from jaxinfer.layers.lora import LoRAWeights
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.runtime.chunks import Chunk, Copy
from jaxinfer.runtime.executor import Step
from jaxinfer.sampling.metadata import EDIT, SamplerOutput, SamplingMetadata

_LIMIT = 600, "has not ended a step in ten minutes"  # as when ranks can no longer reach each other


class Remote:
    """It provides `DraftingExecutor`. Results come in order, so it is also each `Launched`."""

    def __init__(self, workers: WorkerGroup, ranks: range) -> None:
        self._workers, self._ranks = workers, ranks
        self._chunks: Sequence[Chunk] = ()  # of the latest pass

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        self._workers.tell(self._ranks, Forward(list(chunks), list(copies)))
        self._chunks = chunks

    def drafts(self) -> list[list[int]]:
        """The step before must have been read."""
        if not has_unknown_drafts(self._chunks):
            return [list(chunk.drafted) for chunk in self._chunks]
        return self._workers.expect(self._ranks[0], Drafted, *_LIMIT).drafts

    def sample(self, metadata: Sequence[SamplingMetadata]) -> "Remote":
        self._workers.tell(self._ranks, Sample(list(map(_plain, metadata))))
        return self

    def decode(self, steps: Sequence[Step], copies: Sequence[Copy]) -> Iterator["Remote"]:
        for chunks, metadata in steps:
            self.forward(chunks, copies)
            copies = ()
            yield self.sample(metadata)

    @property
    def is_done(self) -> bool:
        return self._workers.has_mail(self._ranks[0])

    def results(self) -> list[SamplerOutput]:
        chosen = self._workers.expect(self._ranks[0], Sampled, *_LIMIT)
        return [SamplerOutput(*output) for output in chosen.output]

    def commit(self, counts: Sequence[int]) -> None:
        self._workers.tell(self._ranks, Commit(list(counts)))

    def write_adapter(self, slot: int, adapter: Mapping[str, LoRAWeights]) -> None:
        self._workers.tell(self._ranks, WriteAdapter(slot, dict(adapter)))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RequestError(
            "update_weights and sleep need all ranks in this process, and this model has workers"
        )

    stage_weights = stage_adapter = stage_sleep = stage_waking = _refuse
    read_block = write_block = weights_digest = _refuse


def has_unknown_drafts(chunks: Sequence[Chunk]) -> bool:
    return any(token < 0 for chunk in chunks for token in chunk.drafted)


def _plain(meta: SamplingMetadata) -> Any:
    edits = None if meta.edits is None else meta.edits.view(np.int32)
    return meta.draw, edits, meta.mask, meta.ranked, meta.keeps, meta.edits_logprobs


def metadata_in(message: Sample) -> list[SamplingMetadata]:
    return [
        SamplingMetadata(
            SamplingRow(*draw),
            None if edits is None else edits.view(EDIT),
            mask,
            ranked,
            keeps,
            after,
        )
        for draw, edits, mask, ranked, keeps, after in message.metadata
    ]
