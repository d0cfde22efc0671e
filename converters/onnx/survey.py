"""Lists a graph's weights in the order in which they feed its outputs. No node is run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from jaxinfer.converters.onnx.fused import FUSED
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.quant.bitplanes import CHUNK

PRODUCTS = "MatMul", "MatMulNBits", "Gemm"

# Sees each node first, with None for an operand that is no weight. True if it has dealt with it.
Special = Callable[[Trace, Node, list[Any]], bool]


def survey(trace: Trace, graph: Graph, outputs: Sequence[str], special: Special) -> None:
    held = {name: Held(stored) for name, stored in graph.stored.items()}
    paths = (graph.making(graph.outputs[name], with_bodies=True) for name in outputs)
    for node in dict.fromkeys(chain.from_iterable(paths)):
        operands = [held.get(name) for name in node.inputs]
        try:
            match node.op, operands:
                case "Identity" | "Cast", [Held() as weight]:
                    held[node.outputs[0]] = weight
                case "Transpose", [Held(rank=2) as weight]:
                    held[node.outputs[0]] = weight.transposed()
                case _ if not special(trace, node, operands):
                    _note(trace, node, operands)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise Unexpected(f"{node}: {error}") from None


def _note(trace: Trace, node: Node, operands: list[Any]) -> None:
    vectors = [x for x in operands if x and _is_vector(trace, node, x)]
    match node.op, operands:
        case "Gather", [Held(rank=2, is_float=True) as table, _] if table.stored.shape[1] > 4:
            trace.tables.append(Use(table.weight()))
        case "GatherBlockQuantized", [table, _, *levels]:
            FUSED[node.op](trace, node, table, np.zeros(1, int), *levels)
        case "Conv", [None, Held() as kernel, *_]:
            rows, *columns = kernel.stored.shape
            trace.use_matrix(kernel.weight().reshaped((rows, math.prod(columns))))
        case "MatMul" | "Gemm", [None, Held(rank=2) as matrix, *_]:
            trace.use_matrix(
                (matrix if node.attributes.get("transB") else matrix.transposed()).weight()
            )
        case "MatMulNBits", _:
            _use_packed(trace, node, operands[1:])
        case op, _ if (op == "Mul" and vectors) or op.endswith("Normalization"):
            if op.startswith("Skip") and len(vectors) == (2 if "Simplified" in op else 3):
                trace.use_bias(vectors.pop())  # of the product before it
            trace.use_vector(vectors.pop(0).weight())
        case op, _ if op.endswith("Integer") or "quantize" in op.lower():
            raise Unexpected("the only integer products that jaxinfer reads are MatMulNBits")
    if node.op in ("Add", "Conv", "Gemm") or node.op.endswith(("Normalization", "Gelu")):
        for vector in vectors:
            trace.use_bias(vector)
    elif vectors and "Attention" in node.op:
        raise Unexpected("it holds weights of its own")


def _use_packed(trace: Trace, node: Node, operands: list[Any]) -> None:
    """Rows that we cannot pack, as of the published towers' 3420 and 4304, become floats."""
    rows, columns, whole = node.attributes["N"], node.attributes["K"], replace(node)
    if is_ragged := columns % CHUNK:
        whole.attributes["K"] += -columns % node.attributes["block_size"]  # as it is stored
    FUSED[node.op](trace, whole, np.zeros((1, 1, columns), "f"), *operands)
    if is_ragged:
        use = trace.products[-1]
        use.weight = use.weight.mapped(lambda values: values[:, :columns], (rows, columns))


def _is_vector(trace: Trace, node: Node, held: Held) -> bool:
    """Plain arithmetic also has constants, which are short, or of no width that a layer has."""
    if held.rank != 1 or not held.is_float:
        return False
    (size,), rows = held.stored.shape, [use.weight.shape[0] for use in trace.products[-1:]]
    return node.op not in ("Add", "Mul") or size in rows or (size >= 32 and not size % 4)
