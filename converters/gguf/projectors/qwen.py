"""The towers of Qwen2.5-VL and Qwen3-VL."""

import re
from typing import Any

import numpy as np

from jaxinfer.converters.gguf.keys import require_neutral
from jaxinfer.converters.gguf.projectors.file import Found, Projector
from jaxinfer.converters.weights import Weight
from jaxinfer.models.qwen_vision import GGUF_NAMES

_PATCHES = "v.patch_embd.weight"


def read(file: Projector) -> Found:
    other = "silu" if "v.position_embd.weight" in file.header.tensors else "gelu"
    require_neutral(file.header, f"clip.use_{other}", [False], "another activation in the tower")
    sections = file.of_model("rope.dimension_sections", list[int], [])
    fields: dict[str, Any] = _fields(file) | {"mrope_section": sections[:3] or None}
    return Found(fields, _weights(file, fields["deepstack_visual_indexes"]), GGUF_NAMES)


def _fields(file: Projector) -> dict[str, Any]:
    get, header = file.get, file.header

    def rows(name: str) -> int | None:
        return header.tensors[name].shape[0] if name in header.tensors else None

    depth, period = min(get("block_count", int), 1024), max(1, get("n_wa_pattern", int, 1))
    pixels = get("image_min_pixels", int, 0), get("image_max_pixels", int, 0)
    is_deep = get("is_deepstack_layers", list[bool], [])
    return {
        "depth": depth,
        "hidden_size": get("embedding_length", int),
        "intermediate_size": rows("v.blk.0.ffn_up.weight"),  # some files state another
        "num_heads": get("attention.head_count", int),
        "out_hidden_size": rows("mm.2.weight"),
        "patch_size": get("patch_size", int),
        "image_mean": get("image_mean", list[float], None),
        "image_std": get("image_std", list[float], None),
        "image_pixels": pixels if all(pixels) else None,
        "spatial_merge_size": get("spatial_merge_size", int, None),
        "num_position_embeddings": rows("v.position_embd.weight"),
        "deepstack_visual_indexes": [layer for layer, is_tapped in enumerate(is_deep) if is_tapped],
        "window_size": get("window_size", int, None),
        "fullatt_block_indexes": list(range(period - 1, depth, period)),
    }


def _weights(file: Projector, tapped: list[int]) -> dict[str, Weight]:
    """The file numbers a deep merger by its layer, and has a convolution for each instant."""

    def ordinal(found: re.Match[str]) -> str:
        return str(tapped.index(int(found[0]))) if int(found[0]) in tapped else f"{found[0]}?"

    weights = {
        re.sub(r"(?<=^v\.deepstack\.)\d{1,4}", ordinal, name): its
        for name, its in file.weights().items()
    }
    first, second = weights.get(_PATCHES), weights.pop(f"{_PATCHES}.1", None)
    if first and second and first.shape == second.shape and len(first.shape) == 2:
        rows, side = first.shape

        def together(values: Any) -> Any:
            halves = (x.reshape(-1, side * side) for x in (values, second.read().decode()))
            return np.hstack(list(halves))

        weights[_PATCHES] = first.mapped(together, (rows // side, 2 * side * side))
    return weights
