"""What a graph does between its weights: its activations, and the keys that each query may see."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from jaxinfer.converters.onnx.dry_run import DryRun
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.trace import Unexpected, Values

Mask = NDArray[np.bool_]  # [queries, keys], true where one sees the other

_ACTIVATIONS = {
    "Relu": "relu",
    "Erf": "gelu",
    "BiasGelu": "gelu",
    "FastGelu": "gelu_new",
    **{op: op for op in ("Celu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu")},
    **{op: op for op in ("Selu", "Softplus", "Softsign", "Tanh", "ThresholdedRelu")},
}
# Which of a fused node's operands mask its scores or are added to them.
_MASKS = {"Attention": (3, 5), "MultiHeadAttention": (4, 5), "Softmax": (0,)}
_HIDDEN = -1000  # a score with this added is as good as gone


class Flow:
    """The nodes that carry a graph's float inputs to some outputs, from first to last."""

    def __init__(self, graph: Graph, outputs: Sequence[str]) -> None:
        self._graph, self.nodes = graph, list[Node]()
        types = {name: value.type.tensor_type.elem_type for name, value in graph.inputs.items()}
        self._carrying = {
            name for name, n in types.items() if "FLOAT" in helper.tensor_dtype_to_string(n)
        }
        paths = (graph.making(graph.outputs[name], with_bodies=True) for name in outputs)
        for node in dict.fromkeys(chain.from_iterable(paths)):
            is_lookup = node.op.startswith("Gather") and node.inputs[0] in graph.stored
            is_fed = not self._carrying.isdisjoint([*node.inputs, *node.results])
            if node.op != "Shape" and (is_fed or (is_lookup and node.inputs[1] in types)):
                self.nodes.append(node)
                self._carrying.update(filter(None, node.outputs))

    @cached_property
    def attentions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in _MASKS]

    def activations(self) -> list[str]:
        """By the names of transformers' configs, or else by those of their nodes."""
        return list(filter(None, map(self._activation, self.nodes)))

    def masks(self, inputs: Mapping[str, Values]) -> list[Mask]:
        """One for each attention, of any size if it hides nothing or is causal by an attribute."""
        run, masks = DryRun(self._graph, inputs), []
        for node in self.attentions:
            is_causal = node.attributes.get("unidirectional") or node.attributes.get("is_causal")
            parts = [part for part in self._masks_of(node, run) if not part.all()]
            masks.append(_together(node, parts + [np.tri(2, dtype=bool)] * bool(is_causal)))
        return masks

    def _activation(self, node: Node) -> str | None:
        match node.op:
            case "Gelu":
                return "gelu_new" if node.attributes.get("approximate") == b"tanh" else "gelu"
            case "Swish" | "QuickGelu":
                alpha = node.attributes.get("alpha", 1.0 if node.op == "Swish" else 1.702)
                return "silu" if alpha == 1 else node.op
            case "Sigmoid":
                return (
                    "silu"
                    if {*map(self._uncast, node.inputs + node.outputs)} in self._products
                    else "sigmoid"
                )
        return _ACTIVATIONS.get(node.op)

    @cached_property
    def _products(self) -> set[frozenset[str]]:
        return {frozenset(map(self._uncast, n.inputs)) for n in self.nodes if n.op == "Mul"}

    def _uncast(self, name: str) -> str:
        while (node := self._graph.makers.get(name)) and node.op in ("Cast", "Identity"):
            name = node.inputs[0]
        return name

    def _masks_of(self, attention: Node, run: DryRun) -> Iterator[Mask]:
        """Follows the scores back to the products that gave them."""
        names = [
            name for at, name in enumerate(attention.inputs) if name and at in _MASKS[attention.op]
        ]
        yield from (_seen(run(name)) for name in names if name not in self._carrying)
        for name in names:  # it grows
            node = self._graph.makers.get(name)
            if not node or name not in self._carrying or "MatMul" in node.op or node.op == "Einsum":
                continue
            names += [
                source for source in node.inputs if source in self._carrying and source not in names
            ]
            match node.op, [source in self._carrying for source in node.inputs]:
                case "Where", [False, keeps_where_true, keeps_where_false] if (
                    keeps_where_true != keeps_where_false
                ):
                    yield run(node.inputs[0]) == keeps_where_true
                case "Add", [True, False] | [False, True] as carrying:
                    yield _seen(run(node.inputs[carrying.index(False)]))
                case "ScatterND" | "Trilu", _:
                    raise Unexpected(f"{node} masks attention in a way that is not supported")


def _seen(values: Values) -> Mask:
    """From a mask of booleans or integers, or from floats that are added to the scores."""
    return np.asarray(values > _HIDDEN if values.dtype.kind == "f" else values != 0)


def _together(node: Node, parts: list[Mask]) -> Mask:
    """Of the first row of the batch, for all heads."""
    try:
        whole = np.atleast_2d(np.logical_and.reduce(np.broadcast_arrays(True, *parts)))
    except ValueError:
        raise Unexpected(f"{node} has masks that do not fit each other") from None
    return np.asarray(whole.reshape(-1, *whole.shape[-2:]).all(axis=0))


def is_causal(mask: Mask) -> bool:
    queries, keys = mask.shape
    return queries > 1 and np.array_equal(mask, np.tri(queries, keys, keys - queries, dtype=bool))


def check_activations(found: Sequence[str], expected: Sequence[str]) -> None:
    for at, (ours, theirs) in enumerate(zip([*expected, "none"], [*found, "none"], strict=False)):
        if ours != theirs:
            raise Unexpected(f"its activation number {at + 1} is {theirs}, not {ours}")
