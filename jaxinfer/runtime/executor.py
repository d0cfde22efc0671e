"""What the engine asks of a copy of the model, whether that runs here or in other processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from jaxinfer.layers.lora import LoRAWeights
from jaxinfer.ops.store import Changes
from jaxinfer.runtime.chunks import Chunk, Copy
from jaxinfer.sampling.metadata import SamplerOutput, SamplingMetadata

Step = tuple[Sequence[Chunk], Sequence[SamplingMetadata]]

Commit = Callable[[], None]


class Launched(Protocol):
    """A step that may still be running."""

    @property
    def is_done(self) -> bool: ...

    def results(self) -> list[SamplerOutput]:
        """Waits for it. Steps are read in order, and each once."""


class Executor(Protocol):
    """A step is launched in two parts.

    Its forward pass needs nothing that the step before it chose, so the host works out penalties
    and masks while that pass runs.
    """

    def forward(self, chunks: Sequence[Chunk], copies: Sequence[Copy]) -> None:
        """It does not wait for the pass."""

    def sample(self, metadata: Sequence[SamplingMetadata]) -> Launched:
        """From the logits of the latest pass."""

    def decode(self, steps: Sequence[Step], copies: Sequence[Copy]) -> Iterator[Launched]:
        """Whole steps of the same rows, each of which is launched when it is asked for."""

    def write_adapter(self, slot: int, adapter: Mapping[str, LoRAWeights]) -> None: ...

    # These three serve the disk tier. Blocks are read and written after those copies.

    def read_block(self, block: int, adp_group: int, copies: Sequence[Copy]) -> list[Any]:
        """Arrays that may still be on their way to the host."""

    def write_block(
        self, block: int, adp_group: int, data: memoryview, copies: Sequence[Copy]
    ) -> None:
        """From the bytes of those arrays, end to end."""

    def weights_digest(self) -> str:
        """It is the same in two processes only if their weights are."""

    # These four prepare a change beside the running steps, and give what then makes it.

    def stage_weights(self, changes: Changes) -> Commit: ...

    def stage_adapter(
        self, slot: int, changes: Mapping[str, LoRAWeights], *, is_new: bool
    ) -> Commit:
        """Unless it is new, its other linear maps keep their weights."""

    def stage_sleep(self) -> Commit: ...

    def stage_waking(self) -> Commit: ...
