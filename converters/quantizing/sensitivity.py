"""How much a model's predictions hang on each weight: the diagonal of its Fisher information.

With tokens drawn from the model's own predictions, the expected square of a weight's gradient is
the curvature of the KL divergence. A matrix keeps only the sums of its rows and of its columns.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.quantizing.layerwise import (
    Layerwise,
    Named,
    Products,
    Share,
    Windows,
    runnable,
    slabs,
)
from jaxinfer.errors import ModelError
from jaxinfer.layers.forward_context import Layer
from jaxinfer.platform.console import progress
from jaxinfer.quant.gptq import Matrix

_PROBE_WINDOWS, _PROBE_TOKENS = 4, 256


class Fisher(NamedTuple):
    """Squared errors `e` add `rows @ e @ columns / (2 * rows.sum())` to a token's KL divergence."""

    rows: Matrix
    columns: Matrix


def random_windows(bundle: Bundle) -> Windows:
    """Unlike a text, they favour no subject. Low ids, which are the common tokens, come oftener."""
    model = runnable(bundle)
    chances = 1 / (np.arange(model.vocabulary) + model.vocabulary / 100)
    shape = _PROBE_WINDOWS, min(model.trained_context, _PROBE_TOKENS)
    ids = np.random.default_rng(0).choice(model.vocabulary, shape, p=chances / chances.sum())
    if (bos := bundle.info.bos_token_id) is not None:
        ids[:, 0] = bos
    return ids.tolist()


class _Differentiated(Products):
    """It keeps each layer's input, and runs the layer again to take a gradient back through it."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.fisher, self.tape = dict[str, Fisher](), list[tuple[Layer, Array]]()

    def run_layer(self, layer: Layer, x: Array) -> Array:
        self.tape.append((layer, x))
        return layer(x)

    def multiply(self, x: Array, weights: Sequence[Named], shares: Sequence[Share]) -> list[Array]:
        forward = partial(super().multiply, weights=weights, shares=shares)

        def backward(x: Array, gradients: list[Array]) -> tuple[Array]:
            pairs = zip(weights, map(np.asarray, gradients), strict=True)
            return (jnp.asarray(sum(self._back(np.asarray(x), *its, shares) for its in pairs)),)

        product = jax.custom_vjp(lambda x: forward(x))
        product.defvjp(lambda x: (forward(x), x), backward)
        return product(x) if isinstance(x, jax.core.Tracer) else forward(x)

    def _back(self, x: Matrix, weight: Named, gradient: Matrix, shares: Sequence[Share]) -> Any:
        matrix, out, fisher = self.bundle.read_whole(weight.name), np.zeros_like(x), self.of(weight)
        for share in shares:
            inputs, own, theirs = x[share.tokens], gradient[share.tokens], share.rows(weight)
            for rows, values in slabs(matrix.take_rows(theirs)):
                out[share.tokens] += own[:, rows] @ values
                squares = np.square(own[:, rows].T @ inputs)
                fisher.rows[theirs][rows] += squares.sum(axis=1)
                fisher.columns[:] += squares.sum(axis=0)
        return out

    def of(self, weight: Named) -> Fisher:
        sizes = self.bundle.tensors[weight.name].shape
        return self.fisher.setdefault(weight.name, Fisher(*(np.zeros(n, "f4") for n in sizes)))

    def add_lookups(self, table: Named, ids: Any, gradient: Matrix) -> None:
        """From the gradient of the first layer's input, whose every residual stream is their rows
        times some number."""
        first, width = self.tape[0][1], table.shape[1]
        gain = jnp.linalg.norm(first[:, :width]) / jnp.linalg.norm(self.look_up(table, ids))
        summed = gradient.reshape(len(ids), -1, width).sum(axis=1)
        squares, fisher = np.square(summed * float(gain)), self.of(table)
        np.add.at(fisher.rows, ids, squares.sum(axis=1))
        fisher.columns[:] += squares.sum(axis=0)


def measure_fisher(bundle: Bundle, windows: Windows) -> dict[str, Fisher]:
    """Of each matrix that the gradient reaches."""
    runner, products = Layerwise(bundle), _Differentiated(bundle)
    model, ids = runner.model, np.concatenate(windows)
    with progress("Measuring sensitivity", 3 * runner.depth) as advance:
        hidden, step = runner.hidden(products, windows, advance)
        logits, back = jax.vjp(lambda x: model.logits(x, step), hidden)
        (gradient,) = back(_surprise_gradient(logits))
        del logits, back
        for layer, x in reversed(products.tape):
            (gradient,) = jax.vjp(layer, x)[1](gradient)
            advance(2)
    products.add_lookups(model.embed_tokens.weight.get_value(), ids, np.asarray(gradient))
    if not all(np.isfinite(its.columns).all() for its in products.fisher.values()):
        raise ModelError(f"{bundle.info.name} computes numbers that are not finite")
    return {
        name: Fisher(*(sums / np.float32(len(ids)) for sums in its))
        for name, its in products.fisher.items()
        if its.rows.any()
    }


@jax.jit
def _surprise_gradient(logits: Array) -> Array:
    """Of the cross-entropy with a token drawn at each position."""
    drawn = jax.random.categorical(jax.random.key(0), logits)
    return jax.nn.softmax(logits) - jax.nn.one_hot(drawn, logits.shape[1])
