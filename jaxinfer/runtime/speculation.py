"""All that the runtime knows of speculative decoding, which `spec_decode` provides."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax import Array

from jaxinfer.layers.cache import CacheSpec
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.forward import Batch

if TYPE_CHECKING:
    from flax import nnx

    from jaxinfer.models.family import LanguageModel


@dataclass(frozen=True)
class Speculation:
    """As it stands, it is none."""

    tokens: int = 0  # the most that a request drafts in a step

    @property
    def networks(self) -> dict[str, nnx.Module]:
        """That run beside the model, by the prefix of their tensors' names."""
        return {}

    @property
    def identity(self) -> object:
        return None

    @property
    def trained_context(self) -> int | None:
        """Of those networks, if they have one of their own."""
        return None

    def caches(self) -> list[CacheSpec]:
        """Of those networks, which share the model's pool."""
        return []

    def observe(
        self,
        weights: Mapping[str, Any],
        model: LanguageModel,
        ids: Array,
        outputs: list[Array],
        bucket: Bucket,
        batch: Batch,
        step: ForwardContext,
    ) -> Any:
        """Traced after the forward pass: what it needs of that."""
        return None


NO_SPECULATION = Speculation()
