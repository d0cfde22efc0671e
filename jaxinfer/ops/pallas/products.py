"""Bringing inputs and weights to the matmul kernel, or for float matrices to XLA's product."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.backend import Input
from jaxinfer.ops.pallas import inputs, words
from jaxinfer.ops.pallas.inputs import result_type
from jaxinfer.ops.pallas.tuning import FEW_TOKENS, Tuning
from jaxinfer.ops.reference_products import joined_products
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.pallas_kernels.codec import TILE_ROWS
from jaxinfer.pallas_kernels.matmul import Chunk, Inputs, Matmul, Tiles
from jaxinfer.pallas_kernels.rows import Form
from jaxinfer.quant import Float8, Tensor

# Activations are divided by this on their way to float16, which lets them reach a million.
_HEADROOM = 16


class _Launch(NamedTuple):
    """Of the kernel, for weights of one format."""

    kernel: Matmul
    form: Form


def project(x: Input, weights: Sequence[Tensor], count: Array, tuning: Tuning) -> list[Array]:
    """One launch readies the inputs for all, and neighbours of one format share another."""
    tokens, runs = inputs.shape_of(x)[0], _runs([w for w in weights if not _is_vector(w)])
    launches = [_launch(run, tokens, 1, tuning) if _is_packed(run[0]) else None for run in runs]
    plain = Form(jnp.bfloat16, tokens, weights[0].shape[1])
    forms = [launch.form if launch else plain for launch in launches]
    vectors = [weight.parts["operand"][0] for weight in weights if _is_vector(weight)]
    tiles, products = Tiles(jnp.reshape(count, 1)), []
    readied, dots = inputs.ready(x, forms, tiles, vectors)
    for run, launch, given in zip(runs, launches, readied, strict=True):
        if launch:
            products += _multiply(launch.kernel, given, run, tiles, tokens)
        else:
            products += joined_products(partial(_float_product, given.values), run)
    return [dots.pop(0)[:, None] if _is_vector(weight) else products.pop(0) for weight in weights]


def grouped(
    x: Input, stacks: Sequence[Tensor], cut: TokenTiles, tokens: Array | None, tuning: Tuning
) -> list[Array]:
    (blocks, height), runs = cut.tokens.shape, _runs(stacks)
    launches = [_launch(run, height, blocks, tuning) for run in runs]
    tiles, products = Tiles(cut.sizes, None if tokens is None else tokens.ravel(), cut.run), []
    readied, _ = inputs.ready(x, [launch.form for launch in launches], tiles)
    for run, launch, given in zip(runs, launches, readied, strict=True):
        products += _multiply(launch.kernel, given, run, tiles, blocks * height)
    return [product.reshape(blocks, height, -1) for product in products]


def _is_packed(weight: Tensor) -> bool:
    return "codes" in weight.parts


def _is_vector(weight: Tensor) -> bool:
    """Such as the gate of a shared expert. Readying the inputs gives its product too."""
    return not _is_packed(weight) and len(weight.parts["operand"]) == 1


def _runs(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    runs = itertools.groupby(weights, lambda weight: _is_packed(weight) and weight.format)
    return [list(run) for _, run in runs]


def _launch(weights: list[Tensor], height: int, blocks: int, tuning: Tuning) -> _Launch:
    """For so many blocks of tokens, each with its own expert if the weights are stacks."""
    format, parts, shape = weights[0].format, weights[0].parts, weights[0].shape
    codec = words.codec_for(format, tuning.gpu)
    experts, tokens = shape[0] if shape[2:] else 1, blocks * height
    takes_fp8 = isinstance(format, Float8) and format.fp8_inputs and not codec
    takes_fp8 = takes_fp8 and tuning.gpu.has_fp8
    dtype = jnp.dtype(jnp.float8_e4m3fn if takes_fp8 and height > FEW_TOKENS else jnp.float16)
    tiles = sum(len(weight.parts["codes"]) for weight in weights) // experts
    results = result_type(tokens, tiles * TILE_ROWS)
    chunk = Chunk.of(parts, dtype, results)
    columns = parts["codes"].shape[1] * chunk.columns
    tiling = tuning.matmul(height, blocks * tiles, columns, chunk)
    headroom = _HEADROOM if dtype == jnp.float16 else 1
    form = Form(
        dtype, tokens + -tokens % tiling.tokens, columns, 1 / headroom, bool(codec), tuning.gpu
    )
    return _Launch(Matmul(tuning.gpu, codec, tiling, experts, headroom, results), form)


@partial(jax.jit, static_argnames=("kernel", "tokens"))  # so that all layers share one lowering
def _multiply(
    kernel: Matmul, x: Inputs, weights: list[Tensor], tiles: Tiles, tokens: int
) -> list[Array]:
    splits = kernel(x, [weight.parts for weight in weights], tiles, tokens)
    joined = sum(list(splits.astype(jnp.float32))[1:], splits[0].astype(jnp.float32))
    heights = (len(weight.parts["codes"]) // kernel.experts * TILE_ROWS for weight in weights)
    starts = itertools.accumulate(heights, initial=0)
    return [joined[:, at : at + w.shape[-2]] for w, at in zip(weights, starts, strict=False)]


def _float_product(x: Array, matrix: Any) -> Array:
    dtype = result_type(len(x), len(matrix))
    return jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=dtype).astype(jnp.float32)
