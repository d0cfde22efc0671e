"""One step of a long short-term memory."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.basic import Linear
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated


class LSTM(Replicated):
    """Its gates are in torch's order."""

    def __init__(self, size: int) -> None:
        self.ih, self.hh = (Linear(("hidden", size), ("gates", 4 * size), bias=True) for _ in "ih")

    def __call__(self, x: Array, state: Array, step: LayerContext) -> Array:
        """From x [rows, size] and [rows, 2, size], the output and the cell, to the next such."""
        gates = self.ih(x, step) + self.hh(state[:, 0], step)
        enter, keep, new, leave = jnp.split(gates, 4, axis=1)
        cell = jax.nn.sigmoid(keep) * state[:, 1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
        return jnp.stack([jax.nn.sigmoid(leave) * jnp.tanh(cell), cell], 1)
