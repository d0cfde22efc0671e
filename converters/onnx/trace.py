"""What a graph did with its weights while it ran on a few tokens.

No matrix is read. Each product with one gives random numbers, and its input is kept. Another model
computes the same function if, given the same numbers, it brings the same input to every matrix.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.weights import Weight
from jaxinfer.quant import Floats, Tensor

Values = NDArray[Any]
FLOAT_TYPES = ("float32", "float16", "bfloat16")

_EMBEDDING_SPREAD = 3e-3  # so small that a norm's epsilon shows


class Unexpected(ValueError):
    """The graph does something that no family does."""


@dataclass(frozen=True)
class Held:
    """An initializer, which stays unread while nodes merely pass it on."""

    stored: Stored
    is_transposed: bool = False
    otherwise: "Held | None" = None  # what an If node would have chosen for a longer context

    @property
    def rank(self) -> int:
        return len(self.stored.shape)

    @property
    def is_float(self) -> bool:
        return self.stored.dtype.name in FLOAT_TYPES

    def transposed(self) -> "Held":
        return replace(self, is_transposed=not self.is_transposed)

    def weight(self) -> Weight:
        if not self.is_float:
            raise Unexpected(f"{self.stored.proto.name} is {self.stored.dtype.name}")
        info = TensorInfo(Floats.of(self.stored.dtype), self.stored.shape)
        weight = Weight(info, lambda: Tensor.of_floats(self.stored.read()))
        return weight.transposed() if self.is_transposed else weight


@dataclass
class Use:
    """One use of a weight."""

    weight: Weight
    identity: Hashable = None  # equal where two uses share their tensors
    given: Values | None = None
    result: Values | None = None
    bias: Weight | None = None


Rotation = tuple[Held, Held]  # tables of cosines and sines


@dataclass(frozen=True)
class Mixer:
    """How a layer's fused nodes mix tokens."""

    kind: str  # one of a config.json's `layer_types`
    window: int | None = None
    scale: float | None = None
    rotation: Rotation | None = None


@dataclass
class Trace:
    """Uses are in the order in which they feed the logits."""

    tables: list[Use] = field(default_factory=list)
    products: list[Use] = field(default_factory=list)
    norms: list[Use] = field(default_factory=list)  # and all other vectors but biases

    # What fused nodes say outright.
    epsilons: list[float] = field(default_factory=list)
    mixers: list[Mixer] = field(default_factory=list)
    rotations: set[Rotation] = field(default_factory=set)  # since the last attention
    gathered: dict[Held, None] = field(default_factory=dict)  # other tables, by their first use
    shown: dict[str, Any] = field(default_factory=dict)  # keys of a config.json

    has_halves: bool = False  # some constant was rounded to 16 bits
    _latest: Use | None = None
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def values(self, value: Any) -> Values:
        """Floats are widened, so that all runs in float32."""
        if isinstance(value, Held):
            value = value.stored.read().T if value.is_transposed else value.stored.read()
        if value.dtype.name not in FLOAT_TYPES[1:]:
            return value
        self.has_halves = True
        return value.astype(np.float32)

    def stand_in(self, shape: tuple[int, ...]) -> Values:
        return self._random.standard_normal(shape, np.float32)

    def look_up(self, table: Weight, identity: Hashable, ids: Values) -> Values:
        rows = self.stand_in((*ids.shape, table.shape[1]))
        self.tables.append(Use(table, identity, ids, _EMBEDDING_SPREAD * rows))
        return _EMBEDDING_SPREAD * rows

    def multiply(self, x: Values, matrix: Weight, identity: Hashable) -> Values:
        result = self.stand_in((*x.shape[:-1], matrix.shape[0]))
        self.use_matrix(matrix, identity, x, result)
        return result

    def use_matrix(self, matrix: Weight, *more: Any) -> None:
        self._latest = Use(matrix, *more)
        self.products.append(self._latest)

    def use_vector(self, vector: Weight) -> None:
        self._latest = Use(vector)
        self.norms.append(self._latest)

    def scale(self, x: Values, vector: Held) -> Values:
        self.use_vector(vector.weight())
        return x * self.values(vector)

    def use_bias(self, vector: Held) -> None:
        """It belongs to the product or norm before it."""
        if self._latest is None or self._latest.bias:
            raise Unexpected(f"{vector.stored.proto.name} is the bias of no matrix or norm")
        self._latest.bias = vector.weight()

    def shift(self, x: Values, vector: Held | Values | None) -> Values:
        """torch gives a norm without a bias a constant one."""
        if not isinstance(vector, Held):
            return x if vector is None else x + vector
        self.use_bias(vector)
        return x + self.values(vector)
