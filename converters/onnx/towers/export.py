"""The files of an exported tower, and what its kinds share in reading them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from jaxinfer.converters import towers
from jaxinfer.converters.files import read_json
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.graph import Graph, Stage, read_graph
from jaxinfer.converters.onnx.sensing import Sensing, processor_steps
from jaxinfer.converters.onnx.survey import Special, survey
from jaxinfer.converters.onnx.trace import Trace, Unexpected
from jaxinfer.converters.weights import Weight
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.tower import Fields, Tower, TowerKind
from jaxinfer.text.tokenizer import Tokenizer, token_id

Matched = tuple[Tower, dict[str, Weight]]


@dataclass(frozen=True)
class Export:
    kind: TowerKind
    config_path: Path
    sensing: Sensing
    shown: Fields  # as a config.json has it
    tokenizer_json: str | None

    @cached_property
    def graphs(self) -> list[Graph]:
        return [read_graph([Stage(file_beside(self.config_path, n))]) for n in self.sensing.files]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.tokenizer_json) if self.tokenizer_json else None

    def token_id(self, spelling: str) -> int | None:
        return token_id(self.tokenizer, spelling) if self.tokenizer else None

    def operations(self) -> dict[str, Fields]:
        return processor_steps(read_json(file_beside(self.config_path, self.sensing.processor)))

    def survey(self, special: Special) -> Trace:
        trace = Trace()
        for graph in self.graphs:
            survey(trace, graph, list(graph.outputs)[:1], special)
        if len(trace.norms) < 3 or len(trace.products) < 7:
            raise Unexpected("it has no layers")
        return trace

    def tower(self, fields: Fields) -> Any:
        config = towers.configure(self.kind.name, fields, self.config_path.parent)
        return self.kind.model_type(config)


def matched(tower: Tower, trace: Trace, others: Mapping[str, Weight]) -> Matched:
    """`others` are the floats that are no module's weight or bias, in any shape."""
    declared, weights = declared_weights(tower), weights_of(tower, assign(tower, trace))
    if odd := (declared.keys() - weights.keys()) ^ others.keys():
        raise Unexpected(f"it differs in having {min(odd)}")
    for name, weight in others.items():
        if prod(weight.shape) != prod(shape := declared[name].shape):
            raise Unexpected(f"{name} is {shape}, but it has {weight.shape} there")
        weights[name] = weight.reshaped(shape)
    return tower, weights
