"""Qwen's vision towers."""

from collections.abc import Iterator
from contextlib import suppress
from math import isqrt
from typing import Any

import numpy as np

from jaxinfer.converters.onnx.dry_run import Unknown, blank_inputs
from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.towers.export import Export, Matched, matched
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Values
from jaxinfer.errors import ModelError
from jaxinfer.models.qwen_vision_config import VisionConfig, stated_fields
from jaxinfer.models.tower import Fields, table

_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
_PUBLISHED = 32, 1280  # the depth and the width of the tower that all sizes of Qwen2.5-VL have
_SIDE = 32  # patches, of a frame with several windows


def match(export: Export) -> Matched:
    for name, spelling in _TOKENS.items():
        number = export.section.fields.get(f"{name}_token_id")
        if number and export.tokenizer and export.token_id(spelling) != number:
            raise ModelError(f"{GENAI_CONFIG} and the tokenizer differ on the id of {spelling}")
    trace = export.survey(_gathers if export.kind.name == "qwen2.5" else _rereads_table)
    heads = {"num_heads": _heads(export.graphs, trace)}
    fields = heads | stated_fields(export.shown) | export.section.fields
    if fields["num_heads"] is None:
        raise Unexpected("it does not show its heads: put the model's config.json beside it")
    fields |= _processor_fields(export.processor) | _sizes(trace)
    c = (tower := export.tower(fields | _windows(export, fields))).config
    export.check_activations(["silu" if c.is_windowed else "gelu"] * c.depth + ["gelu"])
    axes = export.shown.get("mrope_axes")
    if axes and c.rope_axes(len(axes)) != axes:
        raise Unexpected(f"the decoder's RoPE does not have the sections {list(c.mrope_section)}")
    return matched(tower, trace, {})


def _windows(export: Export, fields: Fields) -> Fields:
    """Which layers see the whole frame, and the windows of the others."""
    config = export.tower(fields).config
    seen = _patches_seen(export, config)
    if not (windows := {count for count in seen if count}):
        is_stated = table(export.shown, "vision_config")
        is_published = (config.depth, config.hidden_size) == _PUBLISHED
        if config.is_windowed and not (is_stated or is_published):
            raise Unexpected(
                "it does not show which layers have windows: put the model's config.json beside it"
            )
        return {}
    side = isqrt(max(windows))
    if windows != {side**2}:
        raise Unexpected(f"its layers attend within windows of {sorted(windows)} patches")
    whole = [layer for layer, count in enumerate(seen) if not count]
    return {"fullatt_block_indexes": whole, "window_size": side * config.patch_size}


def _patches_seen(export: Export, c: VisionConfig) -> list[int | None]:
    """By a patch, in each layer that hides some. Nothing if the graph's masks do not tell."""
    masks = []
    for graph, flow in zip(export.graphs, export.flows, strict=True):
        with suppress(Unknown):
            masks += flow.masks(_square_frame(graph))
    for layer, mask in enumerate(masks):
        windows = mask.argmax(axis=1)  # each by its first patch
        is_windowed = c.is_windowed and np.array_equal(mask, windows[:, None] == windows)
        if mask.any() and not (mask.all() or is_windowed):
            raise Unexpected(f"its layer {layer} hides patches that the model attends to")
    counts = [None if mask.all() else int(mask.sum(axis=1).max()) for mask in masks]
    return counts if len(counts) == c.depth and _grids(export.graphs[0]) else []


def _square_frame(graph: Graph) -> dict[str, Values]:
    """Inputs for one with several windows, unless the graph is for frames of one size."""
    blank, grids = blank_inputs(graph, 1, 1), _grids(graph)
    pixels = {name: np.zeros((_SIDE**2, *x.shape[1:]), np.float32) for name, x in blank.items()}
    return pixels | dict.fromkeys(grids, np.array([[1, _SIDE, _SIDE]])) if grids else blank


def _grids(graph: Graph) -> list[str]:
    blank = blank_inputs(graph, 1, 1)
    return [name for name, x in blank.items() if x.shape == (1, 3) and x.dtype.kind == "i"]


def _gathers(trace: Trace, node: Node, operands: list[Any]) -> bool:
    """Qwen2.5 has no table of positions, but an exporter may store one of RoPE's angles."""
    return node.op.startswith("Gather")


def _rereads_table(trace: Trace, node: Node, operands: list[Any]) -> bool:
    """That of positions may be read once for each corner."""
    return _gathers(trace, node, operands) and bool(trace.tables)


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
        values = stored.read().astype(float)
        values = values[1] if _is_table(stored) else values.ravel()  # of angles by position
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
            if is_plain and (2 <= np.prod(stored.shape) <= 64 or _is_table(stored)):
                yield stored


def _is_table(stored: Stored) -> bool:
    return len(stored.shape) == 2 and 2 <= stored.shape[1] <= 64 < stored.shape[0]


def _processor_fields(processor: Fields) -> Fields:
    """It is for images, and says what a config.json would of their patches."""
    names = {"merge_size": "spatial_merge_size", "fixed_size": "image_size"}
    keys = [*names, "patch_size", "temporal_patch_size"]
    fields = {names.get(key, key): processor[key] for key in keys if key in processor}
    return fields | {"video_pixels": None}
