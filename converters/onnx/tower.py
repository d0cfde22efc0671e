"""The vision tower of an onnxruntime-genai folder.

Exporters write its attention in too many ways to follow. So its weights are taken by their order
and their shapes, for the tower that the model's type implies.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle
from jaxinfer.converters import towers
from jaxinfer.converters.files import read_json
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.file import Stored, file_beside
from jaxinfer.converters.onnx.genai import GENAI_CONFIG, Seeing
from jaxinfer.converters.onnx.graph import Graph, Node, Stage, read_graph
from jaxinfer.converters.onnx.survey import survey
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected
from jaxinfer.errors import ModelError
from jaxinfer.models import find_family
from jaxinfer.models.qwen_vision import QwenVision
from jaxinfer.models.qwen_vision_config import stated_fields
from jaxinfer.text.tokenizer import Tokenizer, token_id


def with_tower(bundle: Bundle, folder: Path, seeing: Seeing, shown: dict[str, Any]) -> Bundle:
    """`shown` is what the config.json and the decoder's graph say."""
    if (kind := find_family(bundle.info.family).tower) is None:
        raise ModelError(f"{folder}: the vision model of a {bundle.info.family} is not supported")
    _check_tokens(bundle, seeing)
    graphs = [read_graph([Stage(file_beside(folder / GENAI_CONFIG, n))]) for n in seeing.files]
    try:
        trace = _uses(graphs)
        fields = {"num_heads": _heads(graphs, trace)} | stated_fields(shown) | seeing.fields
        if fields["num_heads"] is None:
            raise Unexpected("it does not show its heads: put the model's config.json beside it")
        processor = read_json(file_beside(folder / GENAI_CONFIG, seeing.processor))
        config = towers.configure(
            kind, fields | _processor_fields(processor) | _sizes(trace), folder
        )
        weights = weights_of(tower := QwenVision(config), assign(tower, trace))
    except Unexpected as error:
        raise ModelError(f"{folder / seeing.files[0]} is no {kind} vision tower: {error}") from None
    return towers.with_tower(bundle, config, weights)


def _check_tokens(bundle: Bundle, seeing: Seeing) -> None:
    tokenizer = Tokenizer(bundle.tokenizer_json) if bundle.tokenizer_json else None
    for spelling, number in seeing.tokens.items():
        if tokenizer and token_id(tokenizer, spelling) != number:
            raise ModelError(f"{GENAI_CONFIG} and the tokenizer differ on the id of {spelling}")


def _uses(graphs: list[Graph]) -> Trace:
    trace = Trace()
    for graph in graphs:
        survey(trace, graph, list(graph.outputs)[:1], _rereads_table)
    if len(trace.norms) < 3 or len(trace.products) < 7:
        raise Unexpected("it has no layers")
    return trace


def _rereads_table(trace: Trace, node: Node, operands: list[Any]) -> bool:
    """That of positions may be read once for each corner."""
    return node.op.startswith("Gather") and bool(trace.tables)


def _sizes(trace: Trace) -> dict[str, Any]:
    first, *_, down, _, last = (use.weight.shape for use in trace.products)
    sizes = {"depth": len(trace.norms) // 2, "hidden_size": first[0], "out_hidden_size": last[0]}
    if trace.tables:
        sizes["num_position_embeddings"] = trace.tables[0].weight.shape[0]
    return sizes | {"intermediate_size": down[1], "deepstack_visual_indexes": []}


def _heads(graphs: list[Graph], trace: Trace) -> int | None:
    """RoPE has a frequency for every four values of a head. A graph for one size of frame has
    none, but a constant shape for its queries, keys and values: [patches, 3, heads, size]."""
    hidden, heads = trace.products[0].weight.shape[0], None
    for stored in _short_constants(graphs):
        values = stored.read().ravel().astype(float)
        if Held(stored).is_float:
            if np.allclose(values, 1e4 ** -(np.arange(len(values)) / len(values)), rtol=0.01):
                return hidden // (4 * len(values))
        elif len(values) == 4 and values[1] == 3 and values[2] > 0:
            heads = int(values[2]) if values[3] in (-1, hidden / values[2]) else heads
    return heads


def _short_constants(graphs: list[Graph]) -> Iterator[Stored]:
    for graph in graphs:
        constants = (n.attributes.get("value") for n in graph.nodes if n.op == "Constant")
        inline = (Stored(tensor) for tensor in constants if tensor and not tensor.data_location)
        for stored in (*graph.stored.values(), *inline):
            is_plain = Held(stored).is_float or stored.dtype == np.int64
            if is_plain and 2 <= np.prod(stored.shape) <= 64:
                yield stored


def _processor_fields(content: dict[str, Any]) -> dict[str, Any]:
    """Of onnxruntime-extensions' list of transforms."""
    fields = {}
    match content:
        case {"processor": {"transforms": list(transforms)}}:
            for transform in transforms:
                match transform:
                    case {
                        "operation": {"type": "Resize", "attrs": {"min_pixels": a, "max_pixels": b}}
                    }:
                        fields["image_pixels"] = a, b
                    case {"operation": {"type": "Normalize", "attrs": {"mean": mean, "std": std}}}:
                        fields |= {"image_mean": mean, "image_std": std}
                    case {"operation": {"type": "PatchImage", "attrs": {"patch_size": size}}}:
                        fields["patch_size"] = size
    return fields
