"""What the device does to logits [rows, vocabulary] around a draw, and the arrays that say how."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from jaxinfer.ops.reference_sampling import kept_weights
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.sampling.metadata import EDIT, MAX_RANKED, UNUSED, SamplingMetadata

_EDITS_A_ROW = 256  # on average, in one call. More take more calls
_BLOCK = 64  # tokens


def pack_draws(metadata: Sequence[SamplingMetadata], rows: int) -> NDArray[np.float32]:
    draws = [meta.draw for meta in metadata] + [UNUSED.draw] * (rows - len(metadata))
    return np.fromiter(chain.from_iterable(draws), np.float32).reshape(rows, -1)


def no_edits(rows: int) -> NDArray[np.int32]:
    """Each line is a row and the four words of an edit. Rows past the last are ignored."""
    return np.full((rows * _EDITS_A_ROW, 1 + EDIT.itemsize // 4), rows, np.int32)


def pack_edits(metadata: Sequence[SamplingMetadata], rows: int) -> Iterator[NDArray[np.int32]]:
    edited = {row: meta.edits for row, meta in enumerate(metadata) if meta.edits is not None}
    owners = np.repeat(list(edited), [len(edits) for edits in edited.values()])
    words = np.concatenate([edits.view(np.int32) for edits in edited.values()]).reshape(-1, 4)
    for start in range(0, len(owners), rows * _EDITS_A_ROW):
        table = no_edits(rows)
        some = slice(start, start + len(table))
        count = len(owners[some])
        table[:count, 0], table[:count, 1:] = owners[some], words[some]
        yield table


def edit(logits: Array, table: Array) -> Array:
    bias, penalty, shift = table[:, 2:].view(jnp.float32).T
    places = logits.at[table[:, 0], table[:, 1]]
    values = places.get(mode="clip") + bias
    return places.set(
        jnp.where(values < 0, values * penalty, values / penalty) + shift, mode="drop"
    )


def pack_normalized(metadata: Sequence[SamplingMetadata], rows: int) -> NDArray[np.bool_]:
    return np.array([meta.edits_logprobs for meta in metadata] + [False] * (rows - len(metadata)))


def normalize(logits: Array, chosen: Array) -> Array:
    """The chosen rows become log-probabilities."""
    return jnp.where(chosen[:, None], jax.nn.log_softmax(logits), logits)


def pack_masks(
    metadata: Sequence[SamplingMetadata], rows: int, vocabulary: int
) -> NDArray[np.uint32]:
    masks = np.full((rows, -(-vocabulary // 32)), 2**32 - 1, np.uint32)
    for row, meta in enumerate(metadata):
        if meta.mask is not None:
            masks[row] = meta.mask
    return masks


def mask(logits: Array, masks: Array) -> Array:
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return jnp.where(bits.reshape(len(masks), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def pack_ranked_draws(metadata: Sequence[SamplingMetadata], rows: int) -> NDArray[np.float32]:
    """For `as_sampled`. A tempered row has no filters, and is not greedy."""
    return pack_draws(
        [
            SamplingMetadata(SamplingRow(meta.draw.temperature or 1))
            if meta.ranked == "tempered"
            else meta
            for meta in metadata
        ],
        rows,
    )


def as_sampled(logits: Array, drawn: tuple[Array, Array]) -> Array:
    """Those of the distribution that each token came from. A greedy or forced one was certain."""
    settings, tokens = SamplingRow(*drawn[0].T), drawn[1][: len(logits), None]
    below_peak = logits - logits.max(axis=1, keepdims=True)
    is_random = ((settings.temperature > 0) & (settings.forced < 0))[:, None]
    others = jnp.where(is_random, jnp.log(kept_weights(below_peak, settings)), -jnp.inf)
    # A kernel may round the edge of a filter otherwise.
    own = jnp.where(is_random, below_peak / settings.temperature[:, None], 0)
    return jnp.where(jnp.arange(logits.shape[1]) == tokens, own, others)


def rank(logits: Array, tokens: Array) -> tuple[Any, ...]:
    """For each row, a `TopLogprobs`, with the likeliest as logprobs and then as ids."""
    total = jax.nn.logsumexp(logits, axis=1)
    best, ids = _top(logits, min(MAX_RANKED, logits.shape[1]))
    rows = jnp.arange(len(logits))
    return logits[rows, tokens[rows]] - total, best - total[:, None], ids, total


def _top(logits: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k`, in an eighth of its time. They all lie in the blocks with the highest maxima."""
    rows, vocabulary = logits.shape
    if vocabulary <= count * _BLOCK:
        best, ids = lax.top_k(logits, count)
        return best, ids
    padded = jnp.pad(logits, ((0, 0), (0, -vocabulary % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    # In order, so that ties go to the lower id. XLA:CPU cannot store a sort once it has run it.
    chosen = lax.top_k(blocks.max(axis=2), count)[1]
    places = (chosen[:, :, None] > chosen[:, None, :]).sum(axis=2)
    chosen = (chosen[:, :, None] * (places[:, :, None] == jnp.arange(count))).sum(axis=1)
    best, at = lax.top_k(jnp.take_along_axis(blocks, chosen[..., None], 1).reshape(rows, -1), count)
    return best, jnp.take_along_axis(chosen, at // _BLOCK, 1) * _BLOCK + at % _BLOCK
