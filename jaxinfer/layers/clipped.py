"""The linear maps of Gemma 4's towers, which may clip what goes in and what comes out."""

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.basic import Linear
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare


class ClippedLinear(Replicated):
    """Every rank has the whole of it, as a part of a sum cannot be clipped."""

    def __init__(self, inputs: int, outputs: int, clips: bool) -> None:
        self.linear, self.clips = Linear(("features", inputs), ("features", outputs)), clips
        if clips:
            self.input_min, self.input_max, self.output_min, self.output_max = (
                declare(("limit", 1)) for _ in range(4)
            )

    def __call__(self, x: Array, step: LayerContext) -> Array:
        if not self.clips:
            return self.linear(x, step)
        limits = self.input_min, self.input_max, self.output_min, self.output_max
        low, high, least, most = (jnp.asarray(limit.get_value()) for limit in limits)
        return self.linear(x.clip(low, high), step).clip(least, most)
