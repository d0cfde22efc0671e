"""From a whole network to the smaller one that each rank runs, and the weights that it takes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.layers.basic import Linear
from jaxinfer.layers.ranks import Ranks
from jaxinfer.layers.sharding import PADDING, Partition, Replicated, Sharded, ShardSpec, nested
from jaxinfer.layers.weights import Declared, declared_weights, modules
from jaxinfer.models import tower
from jaxinfer.ops.store import Shapes
from jaxinfer.platform.storage import digest
from jaxinfer.quant import Floats, Tensor
from jaxinfer.quant.pieces import Piece, divisible

_LEAST_BLOCK = 32  # columns. The CPU kernels round activations in such groups


@dataclass
class Sharding:
    """Its pieces have a first axis for the ranks of a stage."""

    bundle: Bundle
    ranks: Ranks
    adp_groups: int = 1  # of the network being sharded
    networks: Mapping[str, nnx.Module] = field(default_factory=dict)  # once they are sharded
    declared: dict[str, Declared] = field(default_factory=dict)  # as a rank has them
    stages: dict[str, int] = field(default_factory=dict)  # of those that not every stage has
    maps: dict[str, Piece] = field(default_factory=dict)  # the outputs and inputs of each
    _pieces: dict[str, Piece] = field(default_factory=dict)
    _orders: dict[str, NDArray[Any]] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)

    def shard(self, networks: Mapping[str, nnx.Module]) -> None:
        """Shrinks them in place. They are given by the prefix of their weights' names."""
        self.networks = networks
        for network in networks.values():
            check_sharding(network)
        for prefix, network in networks.items() if self.ranks.tp > 1 else ():
            named = dict(modules(network, prefix))
            self.adp_groups = 1 if prefix in tower.PREFIXES else self.ranks.adp
            self._names = {id(module): name for name, module in named.items()}
            for name, module in named.items():
                if isinstance(module, Sharded):
                    spec = module.shard(self)
                    for part_name, part in [(name, module), *modules(module, f"{name}.")]:
                        self._cut(part_name, part, spec)
        for prefix, network in networks.items():
            self.declared |= declared_weights(network, prefix)
        layered = (name for name in self.declared if name.startswith("layers."))
        self.stages = {name: self.ranks.stage_of(int(name.split(".")[1])) for name in layered}

    @property
    def shapes(self) -> Shapes:
        def format_of(name: str) -> Any:
            if name in self._orders:
                return Floats("float32")
            format = self.bundle.tensors[name].format
            return format if self._pieces.get(name, Piece()).columns is None else divisible(format)

        return {name: (format_of(name), w.stacked_shape) for name, w in self.declared.items()}

    @property
    def key(self) -> str:
        """All that shapes the networks."""
        return digest(self.bundle.info.family, self.bundle.info.config, self.shapes)

    def read(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        """No more of the bundle than that rank holds."""
        if self.ranks.count == 1:
            yield from self.bundle.read_tensors()
            return
        for name, piece in self.pieces(rank).items():
            if name in self._orders:
                order = self._orders[name][rank % self.ranks.tp]
                yield name, Tensor.of_floats(order.astype(np.float32))
            else:
                yield name, self.bundle.read_piece(name, piece)

    def pieces(self, rank: int) -> dict[str, Piece]:
        """Of each weight that the rank holds."""
        stage, share = divmod(rank, self.ranks.tp)
        names = (name for name in self.declared if self.stages.get(name, stage) == stage)
        return {name: of_rank(self._pieces.get(name, Piece()), share) for name in names}

    def columns(self, matrix: Any, count: int) -> Partition:
        name = self._names[id(matrix)]
        stored = self.bundle.tensors[f"{name}.weight"]
        block = math.lcm(divisible(stored.format).block, _LEAST_BLOCK)
        shares, order = Partition.even(stored.shape[1], count, block), self._order(name)
        return Partition(shares.total, np.where(shares.held < 0, PADDING, order[shares.held]))

    def _order(self, name: str) -> NDArray[Any]:
        """The input that each stored column takes."""
        if f"{name}.order" in self.bundle.tensors:
            return self.bundle.read_whole(f"{name}.order").decode().astype(int)
        return np.arange(self.bundle.tensors[f"{name}.weight"].shape[1])

    def _cut(self, name: str, module: nnx.Module, spec: ShardSpec) -> None:
        for key, param in list(vars(module).items()):
            if not isinstance(param, nnx.Param) or key == "order":
                continue
            weight = param.get_value()
            axes = zip(weight.axes, weight.stacked_shape[-2:], strict=True)
            piece = Piece(*(_indices(spec, *axis) for axis in axes))
            if isinstance(module, Linear) and key == "weight":
                piece = self._cut_linear(name, module, piece)
            elif key == "bias" and self.maps.get(name, Piece()).columns is not None:
                piece = Piece(_first_alone(weight.shape[0], self.ranks.tp))
            self._note(f"{name}.{key}", param, piece, spec.get("experts"))

    def _cut_linear(self, name: str, linear: Linear, piece: Piece) -> Piece:
        """A rank takes whole blocks of columns. Those of other ranks' inputs get zeros."""
        self.maps[name], (outputs, inputs) = piece, piece
        if outputs is not None:
            linear.outputs = linear.outputs[0], outputs.shape[1]
        if inputs is None:
            return piece
        block = divisible(self.bundle.tensors[f"{name}.weight"].format).block
        columns, order = _covering(inputs, self._order(name), block)
        linear.inputs, linear.order = (linear.inputs[0], inputs.shape[1]), nnx.data(None)
        is_straight = (order == np.arange(order.shape[1])) | (columns < 0)
        if order.shape != inputs.shape or not is_straight.all():
            linear.reorder(order.shape[1])
            self._orders[f"{name}.order"] = order
        return Piece(outputs, columns)

    def _note(self, name: str, param: Any, piece: Piece, experts: Partition | None) -> None:
        weight, (rows, columns) = param.get_value(), piece
        if weight.experts and experts:
            each = weight.stacked_shape[1]
            rows = nested(experts.held, np.arange(each)[None] if rows is None else rows, each)
        sizes = zip(weight.shape, (rows, columns), strict=False)
        shape = tuple(size if held is None else held.shape[1] for size, held in sizes)
        param.set_value(
            Declared(shape, weight.axes, experts.size if experts and weight.experts else 0)
        )
        self._pieces[name] = Piece(rows, columns)


def check_sharding(module: nnx.Module) -> None:
    """Also for a single rank, so that whoever writes a layer is told at once."""
    for part in _parts(module):
        if isinstance(part, Sharded):
            continue
        if not isinstance(part, nnx.Param | Linear):
            check_sharding(part)
        elif not isinstance(module, Replicated):
            raise TypeError(
                f"{type(module).__qualname__} has weights, so it must be Sharded or Replicated"
            )


def _parts(module: nnx.Module) -> Iterator[Any]:
    """Its weights and its modules, also those in lists."""
    for part in module if isinstance(module, nnx.List) else vars(module).values():
        if isinstance(part, nnx.List):
            yield from _parts(part)
        elif isinstance(part, nnx.Param | nnx.Module):
            yield part


def of_rank(piece: Piece, share: int) -> Piece:
    return Piece(*(None if held is None else held[share] for held in piece))


def _indices(spec: ShardSpec, axis: str, size: int) -> NDArray[Any] | None:
    shares = spec.get(axis)
    return shares.times(size // shares.total).held if shares else None


def _first_alone(size: int, ranks: int) -> NDArray[Any]:
    """For the bias of results that the ranks will sum."""
    return np.where(np.arange(ranks)[:, None] == 0, np.arange(size), PADDING)


def _covering(inputs: NDArray[Any], order: NDArray[Any], block: int) -> tuple[Any, Any]:
    """For each rank, the stored columns that it needs, and the place of each one's input.

    A place past the last stands for zero.
    """
    ranks, size = inputs.shape
    places = np.full((ranks, len(order) + 1), size)
    np.put_along_axis(places, inputs, np.arange(size)[None], axis=1)
    places = places[:, order]
    is_needed = (places < size).reshape(ranks, -1, block).any(axis=2).repeat(block, axis=1)
    most = max(is_needed.sum(axis=1).max(), size + -size % block)
    columns, taken = np.full((ranks, most), PADDING), np.full((ranks, most), size)
    for rank, needed in enumerate(map(np.flatnonzero, is_needed)):
        columns[rank, : len(needed)], taken[rank, : len(needed)] = needed, places[rank, needed]
    return columns, taken
