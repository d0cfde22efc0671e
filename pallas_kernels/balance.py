"""Sinkhorn's iteration on a small matrix for each token, which one thread keeps in its registers.

XLA would launch kernels for every round.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels.layouts import COMPILER_PARAMS

_THREADS = 128


@partial(jax.jit, static_argnames=("rounds", "floor"))  # so that all layers share one lowering
def balance(matrices: Array, rounds: int, floor: float) -> Array:
    """Of [tokens, n, n]."""
    tokens = len(matrices)
    entries = jnp.pad(matrices.transpose(1, 2, 0), [(0, 0), (0, 0), (0, -tokens % _THREADS)])
    out = plgpu.kernel(
        partial(_run, rounds, floor),
        out_type=ShapeDtypeStruct(entries.shape, entries.dtype),
        grid=(entries.shape[2] // _THREADS,),
        grid_names=("tokens",),
        compiler_params=COMPILER_PARAMS,
        kernel_name="balance",
    )(entries)
    return out[..., :tokens].transpose(2, 0, 1)


def _run(rounds: int, floor: float, entries: Any, out: Any) -> None:
    tokens, each = pl.ds(lax.axis_index("tokens") * _THREADS, _THREADS), range(entries.shape[0])

    def turn(lines: list[list[Array]]) -> list[list[Array]]:
        """From columns to rows, or back, with each of the given lines divided by its sum."""
        factors = [1 / sum(line, floor) for line in lines]
        return [
            [line[i] * factor for line, factor in zip(lines, factors, strict=True)] for i in each
        ]

    rows = turn([[entries[i, j, tokens] for i in each] for j in each])
    for i, row in enumerate(lax.fori_loop(1, rounds, lambda _, rows: turn(turn(rows)), rows)):
        for j, entry in enumerate(row):
            out[i, j, tokens] = entry
