"""Convolutions over audio frames, as products and sums that need no kernel of their own."""

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare


def neighbours(x: Array, taps: int, stride: int = 1) -> Array:
    """From [..., frames, channels] to the input of a linear map that convolves them.

    Frames are padded with zeros, alike at both ends.
    """
    frames = x.shape[-2]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(taps // 2, taps // 2), (0, 0)])
    around = jnp.stack([padded[..., tap : tap + frames : stride, :] for tap in range(taps)], -1)
    return around.reshape(*around.shape[:-2], -1)


class Depthwise(Replicated):
    """Each channel by itself, over one axis or two. Nothing is padded."""

    def __init__(self, channels: int, taps: int, axes: int, *, bias: bool) -> None:
        self.channels, self.taps, self.axes = channels, taps, axes
        self.weight = declare(("kernel", channels * taps**axes))
        self.bias = declare(("channels", channels)) if bias else None

    def causally(self, x: Array) -> Array:
        """Over one axis, with zeros before its start."""
        return self(jnp.pad(x, [(self.taps - 1, 0), (0, 0)]))

    def __call__(self, x: Array, stride: int = 1) -> Array:
        """Of [*axes, channels], or of one channel that all of its own take."""
        shifted = [x]
        for axis in range(self.axes):
            span, before = x.shape[axis] - self.taps + 1, (slice(None),) * axis
            cuts = [(*before, slice(tap, tap + span, stride)) for tap in range(self.taps)]
            shifted = [part[cut] for part in shifted for cut in cuts]
        weights = jnp.asarray(self.weight.get_value()).reshape(self.channels, -1).T
        terms = [part * weight for part, weight in zip(shifted, weights, strict=True)]
        total = sum(terms[1:], terms[0])
        return total if self.bias is None else total + self.bias.get_value()
