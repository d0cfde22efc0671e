"""Hyper-connections: several residual streams in place of one.

They lie side by side, as [tokens, streams * hidden]. A branch, such as attention, reads a mix of
the streams, and its result is added to each.
"""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta

from jaxinfer.layers.basic import Axis, Linear, project, unit_rms
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare

Streams = Annotated[int, Meta(ge=2, le=8)]
Branch = Callable[[Array], Array]  # which gives this rank's part of its result


def apart(x: Array, streams: int) -> Array:
    return x.reshape(len(x), streams, -1)


class StreamNorm(Replicated):
    """An RMS norm of each stream by itself."""

    def __init__(self, hidden: Axis, streams: int, epsilon: float) -> None:
        self.weight = declare(("streams", streams * hidden[1]))
        self.streams, self.epsilon = streams, epsilon

    def __call__(self, x: Array) -> Array:
        normed = unit_rms(apart(x, self.streams), self.epsilon)
        return normed.reshape(len(x), -1) * self.weight.get_value()


class GatedMix(Replicated):
    """The mean of the normed streams, with a gate on each of their channels."""

    def __init__(self, hidden: Axis, streams: int, rank: int, epsilon: float) -> None:
        wide, narrow = ("streams", streams * hidden[1]), ("rank", rank)
        self.streams = streams
        self.hc_norm = StreamNorm(hidden, streams, epsilon)
        self.input_mix_weight_down = Linear(wide, narrow)
        self.input_mix_weight_up = Linear(narrow, wide)

    def read(self, x: Array, step: LayerContext, *others: Linear) -> list[Array]:
        """The mix, and then what those maps make of the normed streams."""
        normed = self.hc_norm(x)
        narrow, *results = project(normed, step, self.input_mix_weight_down, *others)
        gates = self.input_mix_weight_up(jax.nn.silu(narrow / self.streams), step)
        return [apart(jax.nn.sigmoid(gates) * normed, self.streams).mean(axis=1), *results]


class GatedHyperConnection(GatedMix):
    """Qwen's: each stream takes a share of the result, and is otherwise left as it is."""

    def __init__(self, hidden: Axis, streams: int, rank: int, epsilon: float) -> None:
        super().__init__(hidden, streams, rank, epsilon)
        self.block_inject_weight = Linear(self.input_mix_weight_down.inputs, ("gates", streams))

    def __call__(self, x: Array, branch: Branch, step: LayerContext) -> Array:
        mixed, gates = self.read(x, step, self.block_inject_weight)
        shares, result = (
            2 * jax.nn.sigmoid(gates / self.streams),
            step.ranks.all_reduce(branch(mixed)),
        )
        return x + (shares[:, :, None] * result[:, None]).reshape(x.shape)


class SinkhornHyperConnection(Replicated):
    """GLM's: the streams also flow into each other, by a matrix whose rows and columns sum to 1."""

    def __init__(
        self, hidden: Axis, streams: int, epsilon: float, rounds: int, floor: float
    ) -> None:
        gates = "gates", (2 + streams) * streams
        self.fn = Linear(("streams", streams * hidden[1]), gates)
        self.base, self.scale = declare(gates), declare(("gates", 3))
        self.streams, self.epsilon, self.rounds, self.floor = streams, epsilon, rounds, floor

    def __call__(self, x: Array, branch: Branch, step: LayerContext) -> Array:
        n, each = self.streams, apart(x, self.streams)
        scale = jnp.asarray(self.scale.get_value()).repeat(np.array([n, n, n * n]))
        gates = self.fn(unit_rms(x, self.epsilon), step) * scale + self.base.get_value()
        reading, writing = jnp.split(jax.nn.sigmoid(gates[:, : 2 * n, None]), 2, axis=1)
        flows = jax.nn.softmax(apart(gates[:, 2 * n :], n)) + self.floor
        flows = step.ops.balance(flows, self.rounds, self.floor)
        result = step.ranks.all_reduce(branch(((reading + self.floor) * each).sum(axis=1)))
        moved = sum(flows[:, i, :, None] * each[:, i, None] for i in range(n))
        return (2 * writing * result[:, None] + moved).reshape(x.shape)
