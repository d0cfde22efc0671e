"""The vision tower of an onnxruntime-genai folder.

Exporters write its attention in too many ways to follow. So its weights are taken by their order
and their shapes, for the tower that the model's type implies.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle
from jaxinfer.converters import towers
from jaxinfer.converters.files import read_json
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.file import Stored, file_beside
from jaxinfer.converters.onnx.fused import FUSED
from jaxinfer.converters.onnx.genai import GENAI_CONFIG, Seeing
from jaxinfer.converters.onnx.graph import Graph, Node, Stage, read_graph
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.errors import ModelError
from jaxinfer.models import find_family
from jaxinfer.models.qwen_vision import Tower
from jaxinfer.quant.bitplanes import CHUNK
from jaxinfer.text.tokenizer import Tokenizer, token_id


def with_tower(bundle: Bundle, folder: Path, seeing: Seeing, shown: dict[str, Any]) -> Bundle:
    """`shown` is what the config.json and the decoder's graph say."""
    if (kind := find_family(bundle.info.family).tower) is None:
        raise ModelError(f"{folder}: the vision model of a {bundle.info.family} is not supported")
    _check_tokens(bundle, seeing)
    graphs = [read_graph([Stage(file_beside(folder / GENAI_CONFIG, n))]) for n in seeing.files]
    try:
        trace = _uses(graphs)
        fields = {"num_heads": _heads(graphs, trace)} | towers.stated_fields(shown) | seeing.fields
        if fields["num_heads"] is None:
            raise Unexpected("it does not show its heads: put the model's config.json beside it")
        processor = read_json(file_beside(folder / GENAI_CONFIG, seeing.processor))
        config = towers.configure(
            kind, fields | _processor_fields(processor) | _sizes(trace), folder
        )
        weights = weights_of(tower := Tower(config), assign(tower, trace))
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
        held = {name: Held(stored) for name, stored in graph.stored.items()}
        for node in graph.leading_to(next(iter(graph.outputs))):
            try:
                if passed := _note(trace, node, [held.get(name) for name in node.inputs]):
                    held[node.outputs[0]] = passed
            except (AttributeError, IndexError, KeyError, TypeError) as error:
                raise Unexpected(f"{node}: {error}") from None
    if len(trace.norms) < 3 or len(trace.products) < 7:
        raise Unexpected("it has no layers")
    return trace


def _note(trace: Trace, node: Node, operands: list[Any]) -> Held | None:
    """Gives the weight that the node merely passes on, if it does."""
    vectors = [x for x in operands if x and x.is_float and _is_wide(x.stored.shape)]
    match node.op, operands:
        case "Identity" | "Cast", [Held() as held]:
            return held
        case "Transpose", [Held(rank=2) as held]:
            return held.transposed()
        case "Gather", [Held(rank=2, is_float=True) as table, _] if table.stored.shape[1] > 4:
            if not trace.tables:  # it may be read once for each corner
                trace.tables.append(Use(table.weight()))
        case "GatherBlockQuantized", [table, _, *levels] if not trace.tables:
            FUSED[node.op](trace, node, table, np.zeros(1, int), *levels)
        case "Conv", [None, Held() as kernel, *_]:
            shape = kernel.stored.shape[0], int(np.prod(kernel.stored.shape[1:]))
            trace.use_matrix(kernel.weight().mapped(lambda values: values.reshape(shape), shape))
        case "MatMul" | "Gemm", [None, Held(rank=2) as matrix, *_]:
            trace.use_matrix(
                (matrix if node.attributes.get("transB") else matrix.transposed()).weight()
            )
        case "MatMulNBits", _:
            _use_packed(trace, node, operands[1:])
            return None
        case op, _ if (op == "Mul" and vectors) or op.endswith("Normalization"):
            if op.startswith("Skip") and len(vectors) == (2 if "Simplified" in op else 3):
                trace.use_bias(vectors.pop())  # of the product before it
            trace.use_vector(vectors.pop(0).weight())
    if node.op in ("Add", "Conv", "Gemm") or node.op.endswith(("Normalization", "Gelu")):
        for vector in vectors:
            trace.use_bias(vector)
    elif vectors and "Attention" in node.op:
        raise Unexpected(f"{node} holds weights of its own")
    return None


def _use_packed(trace: Trace, node: Node, operands: list[Any]) -> None:
    """Rows that we cannot pack, as of the published MLPs' 3420 and 4304, become floats."""
    rows, columns, whole = node.attributes["N"], node.attributes["K"], replace(node)
    if is_ragged := columns % CHUNK:
        whole.attributes["K"] += -columns % node.attributes["block_size"]  # as it is stored
    FUSED[node.op](trace, whole, np.zeros((1, 1, columns), "f"), *operands)
    if is_ragged:
        use = trace.products[-1]
        use.weight = use.weight.mapped(lambda values: values[:, :columns], (rows, columns))


def _is_wide(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 and shape[0] >= 32 and not shape[0] % 4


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
            if values[3] in (-1, hidden / values[2]):
                heads = int(values[2])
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
