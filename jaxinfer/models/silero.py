"""Silero's detector of speech, for 16 kHz audio."""

from dataclasses import replace
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxinfer.layers.basic import Linear
from jaxinfer.layers.convolutions import neighbours
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.lstm import LSTM
from jaxinfer.layers.sharding import Replicated

PREFIX = "vad."  # before the names of its tensors, in the checkpoint of a model that came with it
WINDOW, CONTEXT, STATE = 512, 64, (2, 128)  # the first two in samples

_FFT = 256
_CHANNELS, _STRIDES = (_FFT // 2 + 1, 128, 64, 64, 128), (1, 2, 2, 1)


class Silero(Replicated):
    def __init__(self) -> None:
        self.stft = Linear(("kernel", _FFT), ("channels", _FFT + 2))
        sizes = pairwise(_CHANNELS)
        maps = [Linear(("kernel", 3 * a), ("channels", b), bias=True) for a, b in sizes]
        self.convolutions, self.lstm = nnx.List(maps), LSTM(STATE[1])
        self.head = Linear(("kernel", STATE[1]), ("speech", 1), bias=True)

    def __call__(self, windows: Array, state: Array, step: LayerContext) -> tuple[Array, Array]:
        """From [windows, CONTEXT + WINDOW], the probability of speech in each, and the state."""

        def apply(linear: Linear, x: Array) -> Array:
            every = replace(step, count=step.count * x.shape[1])
            return linear(x.reshape(-1, x.shape[2]), every).reshape(*x.shape[:2], -1)

        padded = jnp.pad(windows, [(0, 0), (0, CONTEXT)], "reflect")
        starts = range(0, padded.shape[1] - _FFT + 1, _FFT // 2)
        spectra = apply(self.stft, jnp.stack([padded[:, at : at + _FFT] for at in starts], 1))
        x = jnp.hypot(*jnp.split(spectra, 2, axis=-1))
        for linear, stride in zip(self.convolutions, _STRIDES, strict=True):
            x = jax.nn.relu(apply(linear, neighbours(x, 3, stride)))

        def advance(index: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            state = self.lstm(x[index], carried[1][None], replace(step, count=jnp.int32(1)))[0]
            return carried[0].at[index].set(state[0]), state

        outputs, state = lax.fori_loop(0, step.count, advance, (jnp.zeros_like(x[:, 0]), state))
        return jax.nn.sigmoid(self.head(jax.nn.relu(outputs), step))[:, 0], state
