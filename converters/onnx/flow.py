"""What a graph does between its weights: its activations, and the keys that each query may see."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from jaxinfer.converters.onnx.dry_run import DryRun, float_inputs
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.survey import PRODUCTS
from jaxinfer.converters.onnx.trace import Held, Unexpected, Values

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
_SIDES = "left", "right"
_HIDDEN = -1000  # a score with this added is as good as gone


class Flow:
    """The nodes that carry a graph's data to some outputs, from first to last.

    The data are the rows of its learned tables, and the given inputs or else all of floats.
    """

    def __init__(self, graph: Graph, outputs: Sequence[str], data: Sequence[str] = ()) -> None:
        self._graph, self.nodes = graph, list[Node]()
        self._carrying = set(data or float_inputs(graph))
        paths = (graph.making(graph.outputs[name], with_bodies=True) for name in outputs)
        for node in dict.fromkeys(chain.from_iterable(paths)):
            is_fed = not self._carrying.isdisjoint([*node.inputs, *node.results])
            if node.op not in ("Shape", "Size") and (is_fed or self._is_lookup(node)):
                self.nodes.append(node)
                self._carrying.update(filter(None, node.outputs))

    @cached_property
    def attentions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in _MASKS]

    def activations(self) -> list[str]:
        """By the names of transformers' configs, or else by those of their nodes.

        Tracing repeats a layer for each turn of a loop. Only a matrix's first use counts.
        """
        first, repeated = dict[str, Node](), set[str]()
        for node in self.nodes:
            if matrix := self._matrix(node):
                is_repeated = first.setdefault(matrix, node) is not node
            else:
                is_repeated = not repeated.isdisjoint(node.inputs)
            repeated.update(filter(None, node.outputs * is_repeated))
        once = (node for node in self.nodes if repeated.isdisjoint(node.outputs))
        return list(filter(None, map(self._activation, once)))

    def run(self, inputs: Mapping[str, Values]) -> DryRun:
        return DryRun(self._graph, inputs, self._carrying)

    def masks(self, inputs: Mapping[str, Values]) -> list[Mask]:
        """One for each attention, of any size if it hides nothing or is causal by an attribute."""
        run, masks = self.run(inputs), []
        for node in self.attentions:
            if any(node.attributes.get(f"{side}_window_size", -1) >= 0 for side in _SIDES):
                raise Unexpected(f"{node} has a sliding window")
            is_causal = node.attributes.get("unidirectional") or node.attributes.get("is_causal")
            parts = [part for part in self._masks_of(node, run) if not part.all()]
            masks.append(_together(node, parts + [np.tri(2, dtype=bool)] * bool(is_causal)))
        return masks

    def _is_lookup(self, node: Node) -> bool:
        """A square table may be a mask, unless tokens pick its rows."""
        if not node.op.startswith("Gather"):
            return False
        if not (table := self._graph.stored.get(self._uncast(node.inputs[0]))):
            return False
        is_oblong = Held(table).is_float and len(table.shape) == len(set(table.shape)) == 2
        return is_oblong or node.inputs[1] in self._graph.inputs

    def _matrix(self, node: Node) -> str | None:
        if node.op not in (*PRODUCTS, "Conv"):
            return None
        name = self._uncast(node.inputs[1], "Transpose")
        return name if name in self._graph.stored else None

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
            case "Tanh" if node.outputs[0] in self._shifted:  # as torch spells it before opset 20
                return "gelu_new"
        return _ACTIVATIONS.get(node.op)

    @cached_property
    def _shifted(self) -> set[str]:
        """The values to which a constant is added."""
        sums = (node.inputs for node in self.nodes if node.op == "Add")
        return {name for terms in sums if not self._carrying.issuperset(terms) for name in terms}

    @cached_property
    def _products(self) -> set[frozenset[str]]:
        return {frozenset(map(self._uncast, n.inputs)) for n in self.nodes if n.op == "Mul"}

    def _uncast(self, name: str, *also: str) -> str:
        while (node := self._graph.makers.get(name)) and node.op in ("Cast", "Identity", *also):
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
    if values.dtype.kind != "f":
        return np.asarray(values != 0)
    values = np.atleast_1d(values)
    seen = values > _HIDDEN
    if (seen & (values < values.max(axis=-1, keepdims=True))).any():
        raise Unexpected("its attention favours some positions over others")
    return seen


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
