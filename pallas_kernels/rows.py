"""All that comes between one product and the next, for a token at a time: its norm, its gate or
the merge of its attention, and then the rounding and the order that the next product wants.

A row lies in registers as [segments, SEGMENT], and a warp has every fourth segment.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import layouts
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.codec import CHUNK_COLUMNS, LANE_COLUMNS
from jaxinfer.pallas_kernels.fields import LANES
from jaxinfer.pallas_kernels.matmul import Inputs, Tiles

SEGMENT = LANE_COLUMNS
STRIP = 4 * SEGMENT  # the columns of which each thread has one
WIDEST, WIDEST_MERGE = 160 * STRIP, 48 * STRIP  # that fit in registers

_E4M3 = jnp.finfo(jnp.float8_e4m3fn)
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((4, SEGMENT), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
_load = partial(layouts.load, layout=_LAYOUT)
_STATIC = {"static": True}


class Form(NamedTuple):
    """How a product wants its inputs. E4M3 comes with a scale for each row."""

    dtype: Any
    rows: int  # with the padding, which is not written
    columns: int  # likewise, but that is zeros
    gain: float = 1
    by_lane: bool = False  # in the order of a `Codec`'s chunks
    gpu: Architecture = Architecture()  # which only that order depends on


class Source(Protocol):
    """A tree of arrays, which are references when it is read."""

    def read(self, token: Array, strip: Any, strips: int) -> Array:
        """So many strips of a token's row, from that one on."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum:
    """Of arrays [tokens, segments, SEGMENT], and the RMS norm of that if there is a weight."""

    terms: list[Any]
    weight: Any = None
    epsilon: float = field(default=0.0, metadata=_STATIC)

    def read(self, token: Array, strip: Any, strips: int) -> Array:
        x = reduce(jnp.add, (_load(term.at[token]).astype(jnp.float32) for term in self.terms))
        if self.weight is None:
            return x
        weighted = x * _load(self.weight)
        return weighted * lax.rsqrt((x * x).sum(axis=0).sum() / x.size + self.epsilon)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gate:
    both: Any  # [tokens, 2, segments, SEGMENT] the gates, and what they open
    activation: Callable[[Array], Array] = field(metadata=_STATIC)

    def read(self, token: Array, strip: Any, strips: int) -> Array:
        gate, up = (_load(self.both.at[token, n]).astype(jnp.float32) for n in range(2))
        return self.activation(gate) * up


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Merge:
    """Of attention over the splits of a context, each weighted by its softmax's total."""

    mixed: Any  # [splits, head groups, height * dim / SEGMENT, SEGMENT]
    log_totals: Any  # [splits, head groups, 64] in powers of two
    places: Any  # [3, tokens] its first split, how many it has, and the height of its first head
    gates: Any  # [tokens, segments, SEGMENT] in which each head's follow its queries, or None
    group: int = field(metadata=_STATIC)
    dim: int = field(metadata=_STATIC)
    at_once: int = field(metadata=_STATIC)  # splits whose loads are under way together

    def read(self, token: Array, strip: Any, strips: int) -> Array:
        first, count, height = (self.places[n, token] for n in range(3))
        each = self.group * self.dim // STRIP

        def part(split: Array, n: int) -> tuple[Array, Array]:
            heads, within = lax.div(strip + n, each), lax.rem(strip + n, each)
            column = height * self.dim + within * STRIP
            mixed = _load(self.mixed.at[split, heads, pl.ds(lax.div(column, SEGMENT), 4)])
            log_total = self.log_totals[split, heads, lax.div(column, self.dim)]
            for head in range(1, STRIP // self.dim):  # a strip has several small ones
                later = self.log_totals[split, heads, lax.div(column, self.dim) + head]
                is_earlier = layouts.iota(mixed, 0, _LAYOUT) < head * self.dim // SEGMENT
                log_total = jnp.where(is_earlier, log_total, later)
            return mixed.astype(jnp.float32), log_total

        def add(start: Array, n: int, merged: tuple[Array, Array]) -> tuple[Array, Array]:
            parts = [merged]
            for split in (start + i for i in range(self.at_once)):
                mixed, log_total = part(first + jnp.minimum(split, count - 1), n)
                parts.append((mixed, log_total + jnp.where(split < count, 0, -jnp.inf)))
            peak = reduce(jnp.maximum, (log_total for _, log_total in parts))
            shares = [jnp.exp2(log_total - peak) for _, log_total in parts]
            total = reduce(jnp.add, shares)
            weighted = (mixed * share for (mixed, _), share in zip(parts, shares, strict=True))
            return reduce(jnp.add, weighted) / total, peak + jnp.log2(total)

        merged = lax.fori_loop(
            0,
            lax.div(count + self.at_once - 2, self.at_once),
            lambda i, merged: [add(1 + i * self.at_once, *pair) for pair in enumerate(merged)],
            [part(first, n) for n in range(strips)],
        )
        return jnp.concatenate(
            [self._gated(x, token, strip + n) for n, (x, _) in enumerate(merged)]
        )

    def _gated(self, x: Array, token: Array, strip: Array) -> Array:
        if self.gates is None:
            return x
        each = self.dim // STRIP
        own = strip + (lax.div(strip, each) + 1) * each
        gates = _load(self.gates.at[token, pl.ds(own * len(x), len(x))])
        return x * jax.nn.sigmoid(gates.astype(x.dtype))


def prepare(
    source: Source,
    tiles: Tiles,
    vectors: Sequence[Array],
    rows: int,
    forms: Sequence[Form],
    strips: int,
    blocks: int,
) -> tuple[list[Inputs], list[Array]]:
    """So many rows in each form, and times each of the vectors [segments, SEGMENT].

    A row has so many blocks of so many strips. There must be one, unless it is a `Merge` into 16
    bits. Padding is skipped.
    """
    outs, stages = [], []
    for form in forms:
        inner = (SEGMENT, LANES) if form.by_lane else (SEGMENT,)
        shape = (form.rows, blocks, form.columns // blocks // math.prod(inner))
        scales = ShapeDtypeStruct((form.rows,), jnp.float32) if form.dtype == _E4M3.dtype else None
        outs.append(Inputs(ShapeDtypeStruct((*shape, *inner), form.dtype), scales))
        stages.append(plgpu.SMEM((shape[2], *inner), form.dtype) if form.by_lane else None)

    def run(source: Source, tiles: Tiles, vectors: Any, outs: Any, dots: Any, stages: Any) -> None:
        row, block = lax.axis_index("row"), lax.axis_index("block")

        @pl.when(tiles.find(row, rows)[1])
        def _() -> None:
            token = row if tiles.tokens is None else tiles.tokens[row]
            x = source.read(token, block * strips if blocks > 1 else jnp.int32(0), strips)
            for form, out, stage in zip(forms, outs, stages, strict=True):
                _write(x, form, out, stage, row, block)
            for vector, dot in zip(vectors, dots, strict=True):
                dot[row] = (x * _load(vector).astype(x.dtype)).sum(axis=0).sum()

    results, dots = plgpu.kernel(
        run,
        out_type=[outs, [ShapeDtypeStruct((rows,), jnp.float32) for _ in vectors]],
        scratch_types=[stages],
        grid=(blocks, rows),  # only the last axis may pass 65,535
        grid_names=("block", "row"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        kernel_name=f"{type(source).__name__.lower()}_rows",
    )(source, tiles._replace(experts=None), list(vectors))
    return [Inputs(values.reshape(len(values), -1), scales) for values, scales in results], dots


def _write(x: Array, form: Form, out: Any, stage: Any, row: Array, block: Array) -> None:
    target = out.values.at[row, block]
    if out.scales is not None:
        scale = jnp.maximum(jnp.abs(x).max(axis=0).max() / float(_E4M3.max), 2.0**-100)
        out.scales[row], x = scale, x * (1 / scale)
    x = x * form.gain if form.gain != 1 else x
    if lacking := target.size // SEGMENT - len(x):
        x = jnp.concatenate([x, layouts.zeros((lacking, SEGMENT), _LAYOUT)])
    x = x.astype(form.dtype)
    if not form.by_lane:
        return layouts.store(target, x)
    layouts.store(stage.transpose((0, 2, 1)), x.reshape(x.size // CHUNK_COLUMNS, LANES, SEGMENT))
    form.gpu.commit()
    form.gpu.send(stage, target)
    form.gpu.await_sent()
