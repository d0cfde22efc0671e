"""Qwen's vision towers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.towers.export import Export, Matched, matched
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected
from jaxinfer.errors import ModelError
from jaxinfer.models.qwen_vision_config import stated_fields
from jaxinfer.models.tower import Fields

_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}


def match(export: Export) -> Matched:
    for name, spelling in _TOKENS.items():
        number = export.sensing.fields.get(f"{name}_token_id")
        if number and export.tokenizer and export.token_id(spelling) != number:
            raise ModelError(f"{GENAI_CONFIG} and the tokenizer differ on the id of {spelling}")
    trace = export.survey(_rereads_table)
    heads = {"num_heads": _heads(export.graphs, trace)}
    fields = heads | stated_fields(export.shown) | export.sensing.fields
    if fields["num_heads"] is None:
        raise Unexpected("it does not show its heads: put the model's config.json beside it")
    tower = export.tower(fields | _processor_fields(export.operations()) | _sizes(trace))
    return matched(tower, trace, {})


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


def _processor_fields(operations: dict[str, Fields]) -> Fields:
    resize, colours, patch = (operations.get(n, {}) for n in ("Resize", "Normalize", "PatchImage"))
    pixels = resize.get("min_pixels"), resize.get("max_pixels")
    fields = {f"image_{name}": colours.get(name) for name in ("mean", "std")}
    fields |= {"image_pixels": all(pixels) and pixels, "patch_size": patch.get("patch_size")}
    return {name: value for name, value in fields.items() if value}
