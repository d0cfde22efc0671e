"""One graph, from one file or from the stages of a pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from jaxinfer.converters.onnx.file import Stored, read_file
from jaxinfer.converters.onnx.trace import Unexpected


@dataclass(frozen=True)
class Stage:
    path: Path
    forwarded: Mapping[str, str] = field(default_factory=dict)  # new names for its outputs


@dataclass(frozen=True, eq=False)
class Node:
    proto: onnx.NodeProto
    opset: int
    inputs: list[str]  # names in the whole graph. One that is left out is empty
    outputs: list[str]
    results: tuple[str, ...] = ()  # of its bodies, if it is a loop or a choice
    captured: Mapping[str, str] = field(default_factory=dict)  # by its bodies' names for them

    @property
    def op(self) -> str:
        return self.proto.op_type

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}

    def require(self, **expected: Any) -> None:
        """These attributes must be absent, or have these values."""
        for name, value in expected.items():
            if self.attributes.get(name, value) != value:
                raise Unexpected(f"{name} = {self.attributes[name]!r} is not supported")

    def __str__(self) -> str:
        return f"the {self.op} node {self.proto.name}".strip()


def padded(operands: tuple[Any, ...], count: int) -> list[Any]:
    """Optional inputs at the end may be left out."""
    return [*operands, *[None] * (count - len(operands))]


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    stored: dict[str, Stored] = field(default_factory=dict)
    inputs: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # from a public name to a node's output

    @cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def leading_to(self, output: str) -> Iterator[Node]:
        return self.making(self.outputs[output])

    def making(self, value: str, *, with_bodies: bool = False) -> Iterator[Node]:
        """The nodes that a value needs, each after those of its inputs, from first to last."""
        makers, seen, stack = self.makers, set(), [(value, False)]
        while stack:
            name, is_ready = stack.pop()
            if is_ready:
                yield makers[name]
            elif name in makers and (node := makers[name]) not in seen:
                seen.add(node)
                sources = [*node.inputs, *node.results * with_bodies]
                stack += [(name, True), *((source, False) for source in reversed(sources))]


def read_graph(stages: Sequence[Stage]) -> Graph:
    graph = Graph()
    for number, stage in enumerate(stages):
        _append(graph, stage, f"{number}:")
    return graph


def _append(graph: Graph, stage: Stage, prefix: str) -> None:
    """A stage's inputs are earlier stages' outputs of the same name, or else the whole's inputs."""
    model, stored = read_file(stage.path)
    inputs = {value.name: value for value in model.graph.input if value.name not in stored}
    wired = {name: graph.outputs.get(name, name) for name in inputs} | {"": ""}
    graph.inputs |= {name: value for name, value in inputs.items() if name not in graph.outputs}

    def whole(names: Sequence[str]) -> list[str]:
        return [wired.get(name, prefix + name) for name in names]

    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    for body in (bodies := [model.graph]):
        for node in body.node:
            bodies += (own := [a.g for a in node.attribute if a.HasField("g")])
            results = whole([value.name for each in own for value in each.output])
            free = sorted({name for each in own for name in _free_names(each)})
            captured = dict(zip(free, whole(free), strict=True))
            graph.nodes.append(
                Node(node, opset, whole(node.input), whole(node.output), (*results,), captured)
            )
    graph.stored |= {prefix + name: tensor for name, tensor in stored.items()}
    for name in (value.name for value in model.graph.output):
        graph.outputs[stage.forwarded.get(name, name)] = whole([name])[0]


def _free_names(body: onnx.GraphProto) -> set[str]:
    """Those that it takes from the graphs around it."""
    inner = [a.g for node in body.node for a in node.attribute if a.HasField("g")]
    used = {name for node in body.node for name in node.input}.union(*map(_free_names, inner))
    made = {name for node in body.node for name in node.output}
    return used - made - {"", *(value.name for value in (*body.input, *body.initializer))}
