"""Meeting an average size, with each matrix's bits going where they save the most KL divergence."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle, TensorInfo
from jaxinfer.converters.quantizing.formats import INT8, Formats, is_table, own_weights, packable
from jaxinfer.converters.quantizing.sensitivity import Fisher
from jaxinfer.errors import ConfigError
from jaxinfer.layers.weights import Declared
from jaxinfer.platform.console import progress
from jaxinfer.quant import Affine, Tensor
from jaxinfer.quant.gptq import Matrix
from jaxinfer.quant.grids import Encodable
from jaxinfer.quant.quantize import quantize, with_offsets

_SAMPLED_ROWS = 32
_BLOCKS = 8, 10, 9, 7, 6, 5, 4, 3  # in groups, by preference
_FLOOR = 0.1  # of the usual importance, for a column that the few tokens happened to leave idle
_TABLE_FACTOR = 2  # on the sensitivity of one that was not measured


class Rung(NamedTuple):
    format: Encodable
    bytes: int
    loss: float


def bits_per_weight(bundle: Bundle) -> float:
    """Over all that its network has, packed or not."""
    tensors = [bundle.tensors[name] for name in own_weights(bundle)]
    return 8 * sum(its.bytes for its in tensors) / sum(math.prod(its.shape) for its in tensors)


def column_importance(fisher: Fisher) -> Matrix:
    relative = fisher.columns / fisher.columns.mean()
    return relative + _FLOOR * (np.median(relative) or 1)


def _ladder(weight: Declared) -> list[Encodable]:
    """The formats for a matrix, from the smallest. Offsets lose less, if its width has blocks."""
    if weight.axes[0] == "positions":  # a small table, whose every error reaches all layers
        return [INT8]
    count = next((n for n in _BLOCKS if weight.shape[1] % (n * INT8.group) == 0), None)
    narrow = (with_offsets(b, count) if count else Affine(b, INT8.group) for b in (2, 3, 4, 5, 6))
    return [*narrow, INT8]


class Budget:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._matrices = bundle, packable(bundle, INT8.block)
        own = own_weights(bundle)
        self._weights = sum(math.prod(weight.shape) for weight in own.values())
        self._least = sum(
            TensorInfo(_ladder(its)[0], its.shape).bytes
            if name in self._matrices
            else bundle.tensors[name].bytes
            for name, its in own.items()
        )

    def spare_bytes(self, bits: float) -> int:
        """With each matrix in its smallest format."""
        if (spare := int(bits * self._weights / 8) - self._least) < 0:
            least = math.ceil(800 * self._least / self._weights) / 100
            raise ConfigError(f"--bits must be at least {least} for {self._bundle.info.name}")
        return spare

    def ladders(self, fisher: Mapping[str, Fisher]) -> dict[str, list[Rung]]:
        """A matrix that was not measured is taken to be as sensitive as is usual for its size."""
        samples = dict[str, tuple[Matrix, Fisher]]()
        with progress("Trying formats", 2 * len(self._matrices)) as advance:
            for name in self._matrices:
                samples[name] = _sample(self._bundle.read_whole(name), fisher.get(name))
                advance(1)
            powers = {n: _loss(*samples[n]) / math.prod(w.shape) for n, w in self._matrices.items()}
            usual = np.median([powers[name] for name in powers if name in fisher] or 1)
            ladders = {}
            for name, weight in self._matrices.items():
                guess = usual / (powers[name] or 1) * (_TABLE_FACTOR if is_table(weight) else 1)
                ladders[name] = _rungs(weight, *samples.pop(name), 1 if name in fisher else guess)
                advance(1)
        return ladders


def _sample(matrix: Tensor, fisher: Fisher | None) -> tuple[Matrix, Fisher]:
    """Rows that stand for equal shares of its sensitivity."""
    fisher = fisher or Fisher(*(np.ones(size, np.float32) for size in matrix.shape))
    reached = fisher.rows.cumsum(dtype=np.float64)
    rows = reached.searchsorted((np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * reached[-1])
    return matrix.take_rows(rows).decode(), fisher


def _loss(errors: Matrix, fisher: Fisher) -> float:
    return float(np.square(errors).mean(axis=0) @ fisher.columns / 2)


def _rungs(weight: Declared, sample: Matrix, fisher: Fisher, factor: float) -> list[Rung]:
    def rung(format: Encodable) -> Rung:
        errors = quantize(Tensor.of_floats(sample), format, column_importance(fisher)).decode()
        errors -= sample
        return Rung(format, TensorInfo(format, weight.shape).bytes, factor * _loss(errors, fisher))

    return [rung(format) for format in _ladder(weight)]


def allocate(ladders: Mapping[str, list[Rung]], spare: int) -> Formats:
    """Again and again, takes the step up that saves the most for each byte, if it still fits."""

    def step(name: str, at: int) -> tuple[float, str, int, int]:
        own, above = ladders[name][at : at + 2]
        return (above.loss - own.loss) / (cost := above.bytes - own.bytes), name, at + 1, cost

    formats = {name: rungs[0].format for name, rungs in ladders.items()}
    steps = sorted(step(name, 0) for name, rungs in ladders.items() if rungs[1:])
    while steps:
        _, name, at, cost = heapq.heappop(steps)
        if cost <= spare:
            formats[name], spare = ladders[name][at].format, spare - cost
            if ladders[name][at + 1 :]:
                heapq.heappush(steps, step(name, at))
    return formats
