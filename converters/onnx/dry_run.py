"""Computes the values of a graph that depend on its inputs' shapes and lengths, such as masks.

No matrix is read: all that depends on weights comes out as zeros, of the right shape.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Values
from jaxinfer.converters.onnx.validation import run_plain

_KEEPING_SHAPE = ("Normalization", "Gelu", "MultiHeadAttention", "Relu", "Sigmoid", "Softmax")
_BROADCASTING = ("Add", "Clip", "Div", "Mul", "Sub", "Where")
_MOST_TURNS = 4096  # of a loop


class Unknown(Unexpected):
    """The graph does not show it."""


class DryRun:
    def __init__(
        self, graph: Graph, inputs: Mapping[str, Values], data: Container[str] = ()
    ) -> None:
        """`data` names the values of which only the shape matters."""
        self._graph, self._trace, self._data = graph, Trace(), data
        held = {name: Held(stored) for name, stored in graph.stored.items()}
        self._known: dict[str, Any] = {"": None, **inputs, **held}

    def __call__(self, name: str) -> Values:
        known = self._known
        for node in (n for n in self._graph.making(name) if n.outputs[0] not in known):
            try:
                with np.errstate(all="ignore"):
                    results = self._run(node, [known[source] for source in node.inputs])
            except (
                Exception
            ) as error:  # an operator can fail in any way on operands that do not fit
                raise Unknown(f"its masks cannot be worked out past {node}: {error}") from None
            known |= {n: value for n, value in zip(node.outputs, results, strict=False) if n}
        return self._trace.values(known[name])

    def _run(self, node: Node, operands: list[Any]) -> list[Any]:
        shapes = [x.stored.shape if isinstance(x, Held) else np.shape(x) for x in operands]
        is_data = node.outputs[0] in self._data
        match node.op, operands:
            case "Loop", [turns, *_] if turns is None or self._trace.values(turns) > _MOST_TURNS:
                raise Unexpected("it may never end")
            case op, _ if is_data and op in _BROADCASTING:
                return [_zeros(np.broadcast_shapes(*shapes))]
            case "MatMul", _ if is_data and min(map(len, shapes)) > 2:
                batch = np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
                return [_zeros((*batch, shapes[0][-2], shapes[1][-1]))]
            case "Attention", [_, Held(rank=2), *_]:  # ONNX Runtime's, with its own matrix
                return [_zeros(shapes[0])]
            case "Conv", _:
                return [_zeros(_convolved(node, *shapes[:2]))]
            case "MatMulNBits", _:
                return [_zeros((*shapes[0][:-1], node.attributes["N"]))]
            case "MatMul", [_, Held(rank=2)]:
                return [_zeros((*shapes[0][:-1], shapes[1][1]))]
            case op, _ if op.endswith(_KEEPING_SHAPE):
                return [_zeros(shapes[0])] * len(node.outputs)
        if _has_inner_loop(node.proto):
            raise Unexpected("a loop within it may never end")
        outer = {own: self(whole) for own, whole in node.captured.items()}
        return run_plain(self._trace, node, operands, outer)


def _has_inner_loop(node: NodeProto) -> bool:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return any(each.op_type == "Loop" or _has_inner_loop(each) for each in inner)


def _zeros(shape: tuple[int, ...]) -> Values:
    return np.broadcast_to(np.float32(0), shape)


def _convolved(node: Node, given: tuple[int, ...], kernel: tuple[int, ...]) -> tuple[int, ...]:
    node.require(auto_pad=b"NOTSET")
    sizes, taps = np.array(given[2:]), np.array(kernel[2:])
    pads = np.reshape(node.attributes.get("pads", [0, 0]), (2, -1)).sum(axis=0)
    reach = np.multiply(node.attributes.get("dilations", 1), taps - 1) + 1
    return given[0], kernel[0], *((sizes + pads - reach) // node.attributes.get("strides", 1) + 1)


def blank_inputs(graph: Graph, size: int, length: int) -> dict[str, Values]:
    """One row, with `size` for its other open axes. Integers are `length`, and booleans true."""
    inputs = {}
    for name, value in graph.inputs.items():
        tensor = value.type.tensor_type
        shape = [dim.dim_value or (size if at else 1) for at, dim in enumerate(tensor.shape.dim)]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        fill = np.array(length, dtype) if dtype.kind in "biu" else np.float32(0)
        inputs[name] = np.broadcast_to(fill, shape)
    return inputs


def float_inputs(graph: Graph) -> list[str]:
    types = {name: value.type.tensor_type.elem_type for name, value in graph.inputs.items()}
    return [name for name, n in types.items() if "FLOAT" in helper.tensor_dtype_to_string(n)]
