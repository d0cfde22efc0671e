"""Multi-token prediction (MTP): one more layer, which is trained to see a token further ahead."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Linear, RMSNorm
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.hyper_connections import GatedMix, StreamNorm
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Replicated
from jaxinfer.ops import Input

PREFIX = "mtp."  # of its tensors in a checkpoint


class Predictor(nnx.Module):
    """Its input at a position is the model's state there, and the token that followed. Its output
    is a state of the same kind, from which it can go on."""

    layers: nnx.List[Any]
    width: int  # of a state

    def state_of(self, output: Array, normed: Input, step: ForwardContext) -> Array:
        """From the model's last layer, or else from the input of its head."""
        raise NotImplementedError

    def head_input(self, state: Array, step: ForwardContext) -> Array:
        return state

    def __call__(
        self, embedded: Array, state: Array, angles: Angles, step: ForwardContext
    ) -> Array:
        return self.layers[0](self._joined(embedded, state, step), angles, step)

    def store_kv(self, embedded: Array, state: Array, angles: Angles, step: ForwardContext) -> None:
        self.layers[0].store_kv(self._joined(embedded, state, step), angles, step)

    def _joined(self, embedded: Array, state: Array, step: ForwardContext) -> Array:
        raise NotImplementedError


class ConcatPredictor(Predictor, Replicated):
    def __init__(self, hidden: Axis, epsilon: float, layer: Any) -> None:
        self.width = hidden[1]
        self.pre_fc_norm_embedding = RMSNorm(hidden, epsilon)
        self.pre_fc_norm_hidden = RMSNorm(hidden, epsilon)
        self.fc = Linear(("features", 2 * hidden[1]), hidden)
        self.layers = nnx.List([layer])
        self.norm = RMSNorm(hidden, epsilon)

    def state_of(self, output: Array, normed: Input, step: ForwardContext) -> Array:
        return step.ops.evaluate(normed, step.count)

    def __call__(
        self, embedded: Array, state: Array, angles: Angles, step: ForwardContext
    ) -> Array:
        return self.norm(super().__call__(embedded, state, angles, step), step)

    def _joined(self, embedded: Array, state: Array, step: ForwardContext) -> Array:
        halves = self.pre_fc_norm_embedding(embedded, step), self.pre_fc_norm_hidden(state, step)
        return self.fc(jnp.concatenate(halves, axis=1), step)


class StreamPredictor(Predictor, Replicated):
    """Its state is all of the residual streams."""

    def __init__(self, hidden: Axis, epsilon: float, layer: Any, mix: GatedMix) -> None:
        self.width, self.streams = mix.streams * hidden[1], mix.streams
        self.pre_fc_norm_embedding = RMSNorm(hidden, epsilon)
        self.pre_fc_norm_hidden = StreamNorm(hidden, mix.streams, epsilon)
        self.fc_embedding, self.fc_hidden = Linear(hidden, hidden), Linear(hidden, hidden)
        self.layers = nnx.List([layer])
        self.hyper_connection_mixer = mix

    def state_of(self, output: Array, normed: Input, step: ForwardContext) -> Array:
        return output

    def head_input(self, state: Array, step: ForwardContext) -> Array:
        return self.hyper_connection_mixer.read(state, step)[0]

    def _joined(self, embedded: Array, state: Array, step: ForwardContext) -> Array:
        token = self.fc_embedding(self.pre_fc_norm_embedding.of(embedded), step)
        streams = self.pre_fc_norm_hidden(state).reshape(-1, token.shape[1])
        streams = self.fc_hidden(streams, replace(step, count=step.count * self.streams))
        return streams.reshape(state.shape) + jnp.tile(token, (1, self.streams))
