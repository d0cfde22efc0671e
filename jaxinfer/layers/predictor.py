"""Multi-token prediction: one more layer, which a model trains to see a token further ahead."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Linear, RMSNorm
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.step import Step

PREFIX = "mtp."  # of its tensors in a checkpoint


class Predictor(nnx.Module):
    """Its input at a position is the model's normed output there, and the token that followed."""

    def __init__(self, hidden: Axis, epsilon: float, layer: Any) -> None:
        self.pre_fc_norm_embedding = RMSNorm(hidden, epsilon)
        self.pre_fc_norm_hidden = RMSNorm(hidden, epsilon)
        self.fc = Linear(("features", 2 * hidden[1]), hidden)
        self.layers = nnx.List([layer])
        self.norm = RMSNorm(hidden, epsilon)

    def __call__(self, embedded: Array, hidden: Array, angles: Angles, step: Step) -> Array:
        return self.norm(self.layers[0](self._joined(embedded, hidden, step), angles, step), step)

    def remember(self, embedded: Array, hidden: Array, angles: Angles, step: Step) -> None:
        (layer,), x = self.layers, self._joined(embedded, hidden, step)
        layer.self_attn.remember(layer.input_layernorm.of(x), angles, step)

    def _joined(self, embedded: Array, hidden: Array, step: Step) -> Array:
        halves = self.pre_fc_norm_embedding(embedded, step), self.pre_fc_norm_hidden(hidden, step)
        return self.fc(jnp.concatenate(halves, axis=1), step)
