"""Rotary position embeddings, and the ways in which models stretch them to longer contexts."""

import math
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.forward_context import ForwardContext

Frequencies = NDArray[Any]  # float32
Factor = Annotated[float, Meta(gt=0)]


class Angles(NamedTuple):
    cos: Array  # [tokens, width / 2]
    sin: Array


class _Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type"):
    """Fields and tags are those of `rope_parameters` in a config.json."""

    rope_theta: Factor = 10_000.0

    @property
    def short_context(self) -> int | None:
        """The length past which a sequence has other angles at all of its positions."""
        return None

    def angles_in(self, step: ForwardContext, positions: Array, width: int) -> Angles:
        """For the tokens of a step."""
        return self.angles(positions, width)

    def angles(self, positions: Array, width: int) -> Angles:
        """Positions are [tokens], or [tokens, width / 2] if each frequency has its own."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        # Rounded as transformers rounds them: at position 100,000 the last bit is visible.
        base = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        angles = positions.reshape(len(positions), -1).astype(jnp.float32) * self.stretch(base)
        return Angles(jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude)

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        return frequencies

    @property
    def magnitude(self) -> float:
        return 1.0


class Plain(_Rope, frozen=True, tag="default"):
    pass


class Dynamic(_Rope, frozen=True, tag="dynamic"):
    """Differs from plain only past the trained context, which `max_context` never exceeds."""


class Linear(_Rope, frozen=True, tag="linear"):
    factor: Factor

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        return frequencies / np.float32(self.factor)


class Proportional(_Rope, frozen=True, tag="proportional"):
    """Only the fastest of a head's pairs turn."""

    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Factor = 1.0

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        turning = int(self.partial_rotary_factor * len(frequencies))
        return frequencies / np.float32(self.factor) * (np.arange(len(frequencies)) < turning)


class Tabulated(_Rope, frozen=True, tag="tabulated"):
    """A divisor for each frequency, which is how a GGUF carries Llama 3's scaling."""

    factors: tuple[Factor, ...]
    attention_factor: Factor = 1.0

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        return frequencies / np.array(self.factors, np.float32)

    @property
    def magnitude(self) -> float:
        return self.attention_factor


class LongRope(_Rope, frozen=True, tag="longrope"):
    """Two tables of divisors. The length of a sequence chooses one for all of its tokens."""

    short_factor: tuple[Factor, ...]
    long_factor: tuple[Factor, ...]
    original_max_position_embeddings: Annotated[int, Meta(ge=2)]
    factor: Factor
    attention_factor: Factor | None = None

    @property
    def short_context(self) -> int:
        return self.original_max_position_embeddings

    def angles_in(self, step: ForwardContext, positions: Array, width: int) -> Angles:
        growth = math.log(max(self.factor, 1), self.short_context)
        magnitude = self.attention_factor or math.sqrt(1 + growth)
        short, long = (
            Tabulated(factors, magnitude, rope_theta=self.rope_theta).angles(positions, width)
            for factors in (self.short_factor, self.long_factor)
        )
        is_long = step.is_long(len(positions))[:, None]
        return Angles(*(jnp.where(is_long, *pair) for pair in zip(long, short, strict=True)))


def _blend(frequencies: Frequencies, factor: float, kept: Frequencies) -> Frequencies:
    """Divides by `factor` where `kept` is 0 or less, and keeps them where it is 1 or more."""
    kept = np.clip(kept, 0, 1)
    return (frequencies / factor * (1 - kept) + frequencies * kept).astype(np.float32)


class Llama3(_Rope, frozen=True, tag="llama3"):
    factor: Factor
    low_freq_factor: Factor
    high_freq_factor: Factor
    original_max_position_embeddings: int

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        ramp = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
        return _blend(frequencies, self.factor, (turns - self.low_freq_factor) / ramp)


class Yarn(_Rope, frozen=True, tag="yarn"):
    factor: Factor
    original_max_position_embeddings: int
    beta_fast: Factor = 32
    beta_slow: Factor = 1
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def stretch(self, frequencies: Frequencies) -> Frequencies:
        half = len(frequencies)

        def index_that_turns(times: float) -> float:
            wavelength = self.original_max_position_embeddings / times
            return half * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low, high = index_that_turns(self.beta_fast), index_that_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * half - 1)
        ramp = (np.arange(half, dtype=np.float32) - low) / (high - low or 0.001)
        return _blend(frequencies, self.factor, 1 - ramp)

    @property
    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


Rope = Plain | Dynamic | Linear | Proportional | Tabulated | LongRope | Llama3 | Yarn
