"""The operators with integer weights: MatMulNBits and GatherBlockQuantized."""

import math
from typing import Any

import numpy as np

from jaxinfer.converters.integers import Bytes, Integers, integer_weight, unpack
from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.graph import Node
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Values
from jaxinfer.converters.weights import Weight


def multiply(trace: Trace, node: Node, x: Values, *operands: Any) -> list[Values]:
    codes, scales, zeros, groups, bias, *_ = (*operands, None, None, None)
    if node.attributes.get("weight_prepacked"):
        raise Unexpected("its weights are prepacked for CUDA. Build the model without that option")
    shape = (node.attributes["N"], node.attributes["K"])
    indices = trace.values(groups) if groups else None
    weight = weight_of(shape, *_packing(node), codes, scales, zeros, indices)
    return [trace.shift(trace.multiply(x, weight, (codes, scales, zeros, groups)), bias)]


def look_up(
    trace: Trace, node: Node, codes: Held, ids: Values, scales: Held, zeros: Held | None = None
) -> list[Values]:
    if (node.attributes.get("gather_axis", 0), node.attributes.get("quantize_axis", 1)) != (0, 1):
        raise Unexpected("its groups do not run along each row")
    rows = codes.stored.shape[0]
    shape = (rows, codes.stored.size * 8 // node.attributes.get("bits", 4) // rows)
    weight = weight_of(shape, *_packing(node), codes, scales, zeros)
    return [trace.look_up(weight, (codes, scales, zeros, None), ids)]


def _packing(node: Node) -> tuple[int, int]:
    return node.attributes.get("bits", 4), node.attributes.get("block_size", 128)


def weight_of(
    shape: tuple[int, int],
    bits: int,
    group: int,
    codes: Held,
    scales: Held,
    zeros: Held | None,
    indices: Values | None = None,
) -> Weight:
    rows, groups = shape[0], -(-shape[1] // group)
    row_bytes = (shape[1] * bits // 8, groups * group * bits // 8)  # a short group may be padded
    if codes.stored.size / rows not in row_bytes or codes.is_float or not scales.is_float:
        raise Unexpected(f"its codes do not make a {bits}-bit matrix of {shape}")
    if math.prod(scales.stored.shape) != rows * groups:
        raise Unexpected(f"it needs {rows * groups} scales")
    padded, flat = rows * -(-groups * bits // 8), -(-rows * groups * bits // 8)
    if zeros and (zeros.is_float or zeros.stored.size not in (padded, flat)):
        raise Unexpected("its zero points are not packed integers, one for each group")
    starts_at_zero = not zeros and codes.stored.dtype.name == "uint4"

    def read() -> Integers:
        data, points = _unsigned(codes.stored).reshape(rows, -1), None
        if zeros:
            points = unpack(_unsigned(zeros.stored)[None], bits)[0]
            points = points if zeros.stored.size == padded else points[: rows * groups]
            points = points.reshape(rows, -1)
        elif starts_at_zero:
            points = np.zeros((rows, groups), np.uint8)
        levels = scales.stored.read().reshape(rows, groups)
        return Integers(lambda some: unpack(data[some], bits), levels, points)

    return integer_weight(
        codes.stored.proto.name,
        shape,
        read,
        bits=bits,
        group=group,
        scale_type=scales.stored.dtype,
        zero_points=bool(zeros) or starts_at_zero,
        indices=indices,
    )


def _unsigned(stored: Stored) -> Bytes:
    """Signed nibbles are moved up by 8."""
    return stored.data() ^ np.uint8(0x88) if stored.dtype.name == "int4" else stored.data()
