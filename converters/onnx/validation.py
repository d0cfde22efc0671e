"""Follows a graph's nodes on a few tokens, to see what it does with each weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto
from onnx.reference import ReferenceEvaluator

from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.fused import FUSED
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Values

# What norms, masks, attention and activations are made of. Any other node is refused.
_PLAIN = """
    Abs Add And ArgMax Cast Clip Concat Constant ConstantOfShape Cos CumSum Div Equal Erf Expand
    Flatten Gather GatherElements GatherND Gelu Greater GreaterOrEqual Identity IsNaN Less
    LessOrEqual Log LpNormalization MatMul Max Min Mul Neg NonZero Not Or Pow Range Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceSum Relu Reshape ScatterND Shape Sigmoid Sin Slice Softmax
    Split Sqrt Squeeze Sub Tanh Tile Transpose Trilu Unsqueeze Where
"""
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def trace_graph(graph: Graph, inputs: Mapping[str, Values], output: str) -> tuple[Trace, Values]:
    trace, plain = Trace(), set(_PLAIN.split())
    known: dict[str, Any] = {"": None, **inputs, **{n: Held(s) for n, s in graph.stored.items()}}
    for node in graph.leading_to(output):
        if node.op not in plain | FUSED.keys() | {"Gemm", "If"}:
            raise Unexpected(f"{node} is of a kind that jaxinfer does not know")
        if missing := [name for name in node.inputs if name not in known]:
            raise Unexpected(
                f"{node} needs {missing[0]}, which is no token, position, mask or cache"
            )
        try:
            with np.errstate(all="ignore"):
                results = _run(trace, node, [known[name] for name in node.inputs])
        except Exception as error:  # an operator can fail in any way on operands that do not fit
            raise Unexpected(f"{node}: {error}") from None
        known |= {name: value for name, value in zip(node.outputs, results, strict=False) if name}
    return trace, trace.values(known[graph.outputs[output]])


def _run(trace: Trace, node: Node, operands: list[Any]) -> list[Any]:
    if node.op in FUSED:
        return FUSED[node.op](trace, node, *operands)
    if node.op == "If":
        return _choose(node, operands[0])
    if (result := _with_weight(trace, node, operands)) is not None:
        return [result]
    return run_plain(trace, node, operands, {})


def run_plain(
    trace: Trace, node: Node, operands: list[Any], outer: Mapping[str, Values]
) -> list[Any]:
    """A standard node, in float32. `outer` is what its bodies capture."""
    if node.op == "Cast" and node.attributes["to"] in _FLOATS:
        return [trace.values(operands[0]).astype(np.float32)]
    _check_constants(node.proto)
    feeds = {n: trace.values(v) for n, v in zip(node.proto.input, operands, strict=True) if n}
    alone = GraphProto(node=[node.proto])  # as a bare node would be run in the newest opset
    evaluator = ReferenceEvaluator(alone, opsets={"": node.opset})
    results = evaluator.run([*node.proto.output], {**outer, **feeds})
    return [trace.values(np.asarray(result)) for result in results]


def _with_weight(trace: Trace, node: Node, operands: list[Any]) -> Any:
    """The result of a standard node that uses a weight or passes one on. Otherwise None."""
    attributes = node.attributes
    match node.op, operands:
        case "Identity", [Held() as held]:
            return held
        case "Cast", [Held(is_float=True) as held] if attributes["to"] in _FLOATS:
            return held
        case "Transpose", [Held(rank=2) as held] if attributes.get("perm", [1, 0]) == [1, 0]:
            return held.transposed()
        case "Reshape", [Held(is_float=False, rank=3) as codes, _]:  # a head's, for embeddings
            return codes
        case "Gather", [Held(rank=2, is_float=True) as table, np.ndarray() as ids]:
            if attributes.get("axis", 0) == 0 and not trace.norms:
                return trace.look_up(table.weight(), table, ids)
            trace.gathered[table] = None
        case "MatMul", [np.ndarray() as x, Held(rank=2) as matrix]:
            return trace.multiply(x, matrix.transposed().weight(), matrix.transposed())
        case "Gemm", [np.ndarray() as x, Held(rank=2) as matrix, *bias]:
            if [attributes.get(*a) for a in [("alpha", 1), ("beta", 1), ("transA", 0)]] != [
                1,
                1,
                0,
            ]:
                raise Unexpected("it scales or transposes its input")
            matrix = matrix if attributes.get("transB") else matrix.transposed()
            return trace.shift(trace.multiply(x, matrix.weight(), matrix), next(iter(bias), None))
        case "Mul" | "Add", [np.ndarray() as x, Held() as v] | [Held() as v, np.ndarray() as x]:
            if v.is_float and v.stored.shape == x.shape[-1:] != (1,) and x.ndim > 1:
                return trace.scale(x, v) if node.op == "Mul" else trace.shift(x, v)
    return None


def _choose(node: Node, is_long: Values) -> list[Held]:
    """The builder's LongRoPE: one pair of constant tables for short contexts, and one for long."""

    def constants(branch: GraphProto) -> list[Stored]:
        made = {n.output[0]: n.attribute[0].t for n in branch.node if n.op_type == "Constant"}
        if is_long or any(output.name not in made for output in branch.output):
            raise Unexpected("it does more than choose RoPE tables. Use a graph without branches")
        return [Stored(_inline(made[output.name])) for output in branch.output]

    short, long = (constants(node.attributes[f"{name}_branch"]) for name in ("else", "then"))
    return [Held(a, otherwise=Held(b)) for a, b in zip(short, long, strict=True)]


def _check_constants(node: NodeProto) -> None:
    for attribute in node.attribute:
        for tensor in (attribute.t, *attribute.g.initializer):
            _inline(tensor)
        for inner in attribute.g.node:
            _check_constants(inner)


def _inline(tensor: TensorProto) -> TensorProto:
    """The onnx package would open whichever file a constant names."""
    if tensor.data_location == TensorProto.EXTERNAL:
        raise Unexpected("its constant is in another file, as only initializers may be")
    return tensor
