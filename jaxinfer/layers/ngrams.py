"""Embeddings of the last few tokens together, from tables that are too large for a device.

The host hashes each n-gram to a row for each head, and reads those: see runtime/tables.py.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Axis, Linear, project
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.hyper_connections import StreamNorm, apart
from jaxinfer.layers.recurrent import DilatedConvolution
from jaxinfer.layers.sharding import Replicated

Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class NGrams(Struct, frozen=True, forbid_unknown_fields=True):
    """One layer's table. An equal number of heads is for each length from 2 on."""

    layer: Annotated[int, Meta(ge=0)]
    width: Annotated[int, Meta(ge=1, le=2**16)]  # of all heads together
    boundary: Whole  # a token that no n-gram reaches back over, and that stands for what is there
    multipliers: Annotated[tuple[Whole, ...], Meta(min_length=2, max_length=8)]
    sizes: Annotated[tuple[Whole, ...], Meta(min_length=1)]  # in rows, for each head
    offsets: tuple[Whole, ...]

    def __post_init__(self) -> None:
        heads = len(self.sizes)
        if heads % (len(self.multipliers) - 1) or self.width % heads or not all(self.sizes):
            raise ValueError("the n-gram heads do not fit ngram_size and ple_embed_dim")
        if len(self.offsets) != heads:
            raise ValueError("the n-gram heads lack offsets")

    @property
    def shape(self) -> tuple[int, int]:
        """A table may have more rows."""
        rows = max(map(sum, zip(self.offsets, self.sizes, strict=True)))
        return rows, self.width // len(self.sizes)

    def rows(self, before: Sequence[int], tokens: Sequence[int]) -> NDArray[Any]:
        """[tokens, heads]"""
        reach = len(self.multipliers) - 1
        known = np.array([*[self.boundary] * reach, *before, *tokens], np.int64)
        mixed, is_cut, hashes = known[-len(tokens) :] * self.multipliers[0], np.False_, []
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            earlier = known[-len(tokens) - back : -back]
            is_cut = is_cut | (earlier == self.boundary)
            hashes.append(mixed := mixed ^ np.where(is_cut, self.boundary, earlier) * multiplier)
        return np.repeat(hashes, len(self.sizes) // reach, axis=0).T % self.sizes + self.offsets


class NGramGate(Replicated):
    """Each stream takes as much of the n-grams' value as it agrees with their key."""

    def __init__(
        self, ngrams: NGrams, hidden: Axis, streams: int, taps: int, epsilon: float
    ) -> None:
        found, wide = ("features", ngrams.width), ("streams", streams * hidden[1])
        self.layer, self.streams = ngrams.layer, streams
        self.key_proj, self.value_proj = Linear(found, wide), Linear(found, hidden)
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(hidden, streams, epsilon) for _ in range(3)
        )
        self.conv1d = DilatedConvolution(self.layer, wide, taps, len(ngrams.multipliers))

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        key, value = project(step.looked_up[self.layer], step, self.key_proj, self.value_proj)
        match = apart(self.norm_key(key) * self.norm_query(x), self.streams).sum(axis=2)
        match /= value.shape[1] ** 0.5
        shares = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
        taken = (shares[:, :, None] * value[:, None]).reshape(x.shape)
        return taken + self.conv1d(self.norm_conv(taken), step)
