"""Readying a product's inputs in one launch: by the rows kernel, or by XLA where it needs no more.

Activations are float32 to the layers, but a long step's products write 16 bits. A kernel that
reads such a result narrows it again, and joins what was sliced from it. XLA cancels both.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.backend import ACTIVATIONS, Gated, Input, Normed
from jaxinfer.ops.indices import divide
from jaxinfer.ops.pallas.splits import Unmerged
from jaxinfer.ops.pallas.tuning import FEW_TOKENS
from jaxinfer.ops.reference import Reference
from jaxinfer.pallas_kernels import rows
from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, LANE_COLUMNS
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.matmul import Inputs, Tiles
from jaxinfer.pallas_kernels.rows import SEGMENT, STRIP, Form
from jaxinfer.quant.float8 import round_inputs

_MERGED_AT_ONCE = 15  # splits beside the first, when the tokens are few


def result_type(tokens: int, rows: int) -> Any:
    """Small results stay in the L2 cache. So do the logits of up to 384 requests."""
    return jnp.dtype(jnp.bfloat16 if tokens > 384 and rows >= 1024 else jnp.float32)


def as_written(parts: Sequence[Array]) -> Array:
    """The results [tokens, ...] of one product, side by side."""
    joined = jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
    return joined.astype(result_type(*joined.shape))


def shape_of(x: Input) -> tuple[int, ...]:
    if isinstance(x, Normed | Gated):
        return (x.x if isinstance(x, Normed) else x.gate).shape
    return cast(Array | Unmerged, x).shape


def ready(
    x: Input, forms: Sequence[Form], tiles: Tiles, vectors: Sequence[Array] = ()
) -> tuple[list[Inputs], list[Array]]:
    """x in each form, and its product with each of the vectors."""
    distinct, (tokens, width) = tuple(dict.fromkeys(forms)), shape_of(x)
    has_scales = any(form.dtype == jnp.float8_e4m3fn for form in forms)
    if isinstance(x, Unmerged) and has_scales and width > rows.WIDEST_MERGE:
        return ready(merged(x), forms, tiles, vectors)
    if isinstance(x, Unmerged):
        is_by_kernel = x.fills_strips
    else:  # XLA fuses all but reductions, and skips no padding
        reduces = isinstance(x, Normed) or has_scales
        is_by_kernel = (reduces or tiles.experts is not None) and not width % STRIP
    if is_by_kernel and width <= rows.WIDEST:
        height = tokens if tiles.tokens is None else len(tiles.tokens)
        readied, dots = _by_kernel(
            _source(x), tiles, list(map(_segments, vectors)), height, width, distinct
        )
    else:
        plain = x.merged() if isinstance(x, Unmerged) else Reference().evaluate(x, tiles.sizes[0])
        plain = plain if tiles.tokens is None else plain[tiles.tokens]
        readied = [_by_xla(plain, form) for form in distinct]
        dots = [(plain * vector).sum(axis=1) for vector in vectors]
    return [readied[distinct.index(form)] for form in forms], dots


def merged(x: Unmerged) -> Array:
    (plain,), _ = ready(x, [Form(jnp.float32, *x.shape)], Tiles(x.count[None]))
    return plain.values


def _segments(array: Array) -> Array:
    return array.reshape(*array.shape[:-1], -1, SEGMENT)


def _source(x: Input) -> rows.Source:
    if isinstance(x, Normed):
        terms = [x.x] if x.plus is None else [x.x, as_written([x.plus])]
        return rows.Sum(list(map(_segments, terms)), _segments(x.weight), x.epsilon)
    if isinstance(x, Gated):
        both = as_written([x.gate, x.up]).reshape(len(x.gate), 2, -1)
        return rows.Gate(_segments(both), ACTIVATIONS[x.activation])
    if isinstance(x, Unmerged):
        mixed = _segments(x.mixed.reshape(*x.mixed.shape[:2], -1))
        gates = None if x.gates is None else _segments(x.gates)
        return rows.Merge(mixed, x.log_totals, x.places, gates, x.group, x.mixed.shape[3], 1)
    return rows.Sum([_segments(cast(Array, x))])


@partial(jax.jit, static_argnums=(3, 4, 5))  # so that all layers share one lowering
def _by_kernel(
    source: rows.Source,
    tiles: Tiles,
    vectors: list[Array],
    height: int,
    width: int,
    forms: Sequence[Form],
) -> tuple[list[Inputs], list[Array]]:
    """A merge is spread over a block for each chunk if it is wide, or has few tokens, and so many
    splits."""
    blocks = 1
    if isinstance(source, rows.Merge) and not vectors and not width % CHUNK_COLUMNS:
        if height <= FEW_TOKENS:
            source = replace(source, at_once=_MERGED_AT_ONCE)
        if height <= FEW_TOKENS or width > rows.WIDEST_MERGE:
            blocks = width // CHUNK_COLUMNS
    return rows.prepare(source, tiles, vectors, height, forms, width // blocks // STRIP, blocks)


@partial(jax.jit, static_argnums=1)
def _by_xla(x: Array, form: Form) -> Inputs:
    x = jnp.pad(x, ((0, form.rows - len(x)), (0, form.columns - x.shape[1])))
    if form.dtype == jnp.float8_e4m3fn:
        values, scales = round_inputs(x)
        return Inputs(values, scales[:, 0])
    x = (x * form.gain).astype(form.dtype)
    if form.by_lane:  # as a gather, since XLA gives a transpose a launch of its own
        chunk, place = divide(jnp.arange(form.columns), CHUNK_COLUMNS)
        column, lane = divide(place, LANES)
        x = x[:, chunk * CHUNK_COLUMNS + lane * LANE_COLUMNS + column]
    return Inputs(x, None)
