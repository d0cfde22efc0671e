"""The files of an exported tower, and what its kinds share in reading them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from jaxinfer.converters import towers
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.dry_run import Unknown, float_inputs
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.flow import Flow, check_activations
from jaxinfer.converters.onnx.graph import Graph, Stage, read_graph
from jaxinfer.converters.onnx.processors import read_processor
from jaxinfer.converters.onnx.survey import Special, survey
from jaxinfer.converters.onnx.tower_config import TowerSection
from jaxinfer.converters.onnx.trace import Trace, Unexpected, Values
from jaxinfer.converters.tokenizers import parsed
from jaxinfer.converters.weights import Weight
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.tower import Fields, Tower, TowerKind

Matched = tuple[Tower, dict[str, Weight]]


@dataclass(frozen=True)
class Export:
    kind: TowerKind
    config_path: Path
    section: TowerSection
    shown: Fields  # as a config.json has it
    tokenizer_json: str | None

    @cached_property
    def graphs(self) -> list[Graph]:
        return [read_graph([Stage(file_beside(self.config_path, n))]) for n in self.section.files]

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return parsed(self.tokenizer_json) if self.tokenizer_json else None

    def token_id(self, spelling: str) -> int | None:
        return self.tokenizer.token_to_id(spelling) if self.tokenizer else None

    @cached_property
    def processor(self) -> Fields:
        """As transformers' would have it."""
        path = file_beside(self.config_path, self.section.processor)
        return read_processor(path, self.kind.name)

    def survey(self, special: Special) -> Trace:
        trace = Trace()
        for graph in self.graphs:
            survey(trace, graph, list(graph.outputs)[:1], special)
        if len(trace.norms) < 3 or len(trace.products) < 7:
            raise Unexpected("it has no layers")
        return trace

    @cached_property
    def flows(self) -> list[Flow]:
        """A graph's first floats are pixels or mel frames. Others may be masks."""
        return [Flow(g, list(g.outputs)[:1], float_inputs(g)[:1]) for g in self.graphs]

    def check_activations(self, expected: Sequence[str]) -> None:
        """One GELU stands for the other, as ONNX Runtime's optimizer exchanges them."""
        found = (name for flow in self.flows for name in flow.activations())
        check_activations([name.removesuffix("_new") for name in found], expected)

    def check_masks(self, inputs: Mapping[str, Values], is_real: Values, layers: int) -> None:
        """On those inputs, each real position must attend to all real ones and to no other.

        Where the graph does not show that, the config.json of its model must.
        """
        try:
            if len(masks := self.flows[0].masks(inputs)) < layers:
                raise Unknown(f"it shows the masks of {len(masks)} of its {layers} layers")
        except Unknown as error:
            if not (folder := self.config_path.parent).joinpath("config.json").exists():
                raise Unexpected(f"{error}. Put the model's config.json beside it") from None
            stated = self.kind.read_config(self.shown, towers.processors(None))
            return towers.require_fixed(self.kind, stated, folder)
        for layer, mask in enumerate(masks):
            rows = mask[is_real] if len(mask) == len(is_real) else mask  # else alike for all
            if rows.shape[1] not in (1, len(is_real)) or (is_real & ~rows).any():
                raise Unexpected(f"its layer {layer} hides positions that are no padding")
            if (rows & ~is_real).any():
                raise Unexpected(f"its layer {layer} attends to padding")

    def tower(self, fields: Fields) -> Any:
        """With those fields over what its processor says."""
        given = dict.fromkeys(towers.processors(None), self.processor)
        said = self.kind.read_config({}, given)
        config = towers.configure(self.kind.name, said | fields, self.config_path.parent)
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
