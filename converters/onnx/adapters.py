"""LoRA branches in a decoder's graph, and the `.onnx_adapter` files that replace their weights."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from jaxinfer.converters.files import bytes_of, refuse_lfs_pointer
from jaxinfer.converters.onnx.assignment import Site
from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.packed import weight_of
from jaxinfer.converters.onnx.survey import PRODUCTS
from jaxinfer.converters.onnx.trace import Held, Unexpected, Values
from jaxinfer.errors import ModelError
from jaxinfer.layers.lora import LoRAWeights

Tensors = Mapping[str, Stored]


@dataclass(frozen=True)
class Branch:
    base: Stored
    down: Node
    up: Node


def read_adapter_file(path: Path) -> Tensors:
    """A FlatBuffer, whose root's fourth field lists tables of a name, sizes, a type and bytes."""
    refuse_lfs_pointer(path)

    def number(at: int, kind: str = "I") -> int:
        return struct.unpack(f"<{kind}", data[at : at + struct.calcsize(kind)])[0]

    def place(table: int, index: int) -> int:
        return table + number(table - number(table, "i") + 4 + 2 * index, "H")

    def vector(table: int, index: int, each: int) -> range:
        start = (at := place(table, index)) + number(at) + 4
        if (end := start + each * number(start - 4)) > len(data):
            raise ValueError("it is truncated")
        return range(start, end, each)

    def tensor(table: int) -> Stored:
        name, values = vector(table, 0, 1), vector(table, 3, 1)
        proto = TensorProto(name=data[name.start : name.stop].decode())
        proto.data_type = number(place(table, 2))
        proto.dims.extend(number(at, "Q") for at in vector(table, 1, 8)[:8])
        if (stored := Stored(proto, (path, values.start))).size != len(values):
            raise ValueError(f"{proto.name} does not fill its shape")
        return stored

    try:
        with bytes_of(path) as data:
            if data[4:8] != b"TORT":
                raise ValueError("it lacks the mark of one")
            return {(t := tensor(at + number(at))).proto.name: t for at in vector(number(0), 3, 4)}
    except (ValueError, KeyError, struct.error) as error:
        raise ModelError(f"{path} is not an adapter of ONNX Runtime: {error}") from None


def cut_branches(graph: Graph, names: set[str]) -> tuple[Graph, list[Branch]]:
    """Without the sums that those weights feed, which must add nothing until an adapter is set."""

    def is_adapted(node: Node | None) -> bool:
        return bool(node and node.op in PRODUCTS and node.proto.input[1] in names)

    nodes, branches, makers = list(graph.nodes), [], graph.makers
    defaults = {stored.proto.name: stored for stored in graph.stored.values()}
    for at, node in enumerate(nodes):
        if node.op != "Add" or not any(is_adapted(makers.get(name)) for name in node.inputs):
            continue
        base, up = sorted((makers.get(name, node) for name in node.inputs), key=is_adapted)
        down = makers.get(up.inputs[0], node)
        if not (is_adapted(down) and base.op in PRODUCTS and base.inputs[0] == down.inputs[0]):
            raise Unexpected(f"{node} is no sum of a product and its LoRA branch")
        if _matrix(up, defaults).any():
            raise Unexpected(f"{up} adds something when no adapter is set")
        branches.append(Branch(graph.stored[base.inputs[1]], down, up))
        passing = helper.make_node("Identity", base.outputs[:1], node.outputs, node.proto.name)
        nodes[at] = replace(node, proto=passing, inputs=base.outputs[:1])
    if names and not branches:
        raise Unexpected("it has none of its adapters' weights")
    return replace(graph, nodes=nodes), branches


def low_ranks(
    branches: list[Branch], sites: Mapping[str, Site], given: Tensors
) -> dict[str, LoRAWeights]:
    """By the names of our modules."""
    by_base, adapter = {branch.base: branch for branch in branches}, {}
    for name, site in sites.items():
        held: Any = site.use.identity
        branch = held and by_base.get((held[0] if isinstance(held, tuple) else held).stored)
        if branch and branch.up.proto.input[1] in given:
            rows, columns = site.use.weight.shape
            down = _matrix(branch.down, given)[:, :columns]
            up = _matrix(branch.up, given)[:, : len(down)]
            if (down.shape[1], *up.shape) != (columns, rows, len(down)):
                raise Unexpected(f"an adapter does not fit {name}")
            adapter[name] = down, up[site.rows].T
    return adapter


def _matrix(node: Node, tensors: Tensors) -> Values:
    """[outputs, inputs], with any padding. Its rank is that of the tensors, and not the node's."""
    if missing := [name for name in node.proto.input[1:4] if name and name not in tensors]:
        raise Unexpected(f"an adapter lacks {missing[0]}")
    first, *others = (Held(tensors[name]) if name else None for name in node.proto.input[1:4])
    if not first or first.rank != (3 if others else 2):
        raise Unexpected(f"the weight of {node} is no matrix")
    if not (others and others[0]):
        return first.stored.read().T.astype(np.float32)
    (rows, groups, _), group = first.stored.shape, node.attributes["block_size"]
    packing = node.attributes.get("bits", 4), group, first, others[0], [*others, None][1]
    return weight_of((rows, groups * group), *packing).read().decode()
