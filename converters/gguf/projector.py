"""The vision tower of a GGUF, which is in an `mmproj` file of its own."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters import towers
from jaxinfer.converters.gguf.blocks import weight_of
from jaxinfer.converters.gguf.header import Header, read_header
from jaxinfer.converters.gguf.keys import require_neutral
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.models.qwen_vision import GGUF_NAMES
from jaxinfer.models.registry import find_family

_KINDS = {"qwen2.5vl_merger": "qwen2.5", "qwen3vl_merger": "qwen3"}
_PATCHES = "v.patch_embd.weight"


def with_projector(bundle: Bundle, model: Header, path: Path) -> Bundle:
    header, wanted = read_header(path), find_family(bundle.info.family).tower
    own = header.get("clip.vision.projector_type", str, None)
    name = own or header.get("clip.projector_type", str)
    if not wanted or _KINDS.get(name) != wanted:
        raise ModelError(f"{path} is a {name} projector, which is not for {bundle.info.family}")
    other = "gelu" if wanted == "qwen2.5" else "silu"
    require_neutral(header, f"clip.use_{other}", [False], "another activation in the tower")
    sections = f"{model.get('general.architecture', str)}.rope.dimension_sections"
    fields = _fields(header) | {"mrope_section": model.get(sections, list[int], [])[:3] or None}
    config = towers.configure(wanted, fields, path)
    weights = _weights(header, config.deepstack_visual_indexes)
    return towers.with_tower(bundle, config, towers.match_tower(path, config, weights, GGUF_NAMES))


def _fields(header: Header) -> dict[str, Any]:
    def get(key: str, kind: Any, *default: Any) -> Any:
        return header.get(f"clip.vision.{key}", kind, *default)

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


def _weights(header: Header, tapped: tuple[int, ...]) -> dict[str, Weight]:
    """The file numbers a deep merger by its layer, and has a convolution for each instant."""

    def ordinal(found: re.Match[str]) -> str:
        return str(tapped.index(int(found[0]))) if int(found[0]) in tapped else f"{found[0]}?"

    weights = {
        re.sub(r"(?<=^v\.deepstack\.)\d{1,4}", ordinal, name): weight_of(
            replace(t, shape=(t.rows, t.shape[-1])) if t.shape[2:] else t
        )
        for name, t in header.tensors.items()
    }
    first, second = weights.get(_PATCHES), weights.pop(f"{_PATCHES}.1", None)
    if first and second and first.shape == second.shape and len(first.shape) == 2:
        rows, side = first.shape

        def together(values: Any) -> Any:
            halves = (x.reshape(-1, side * side) for x in (values, second.read().decode()))
            return np.hstack(list(halves))

        weights[_PATCHES] = first.mapped(together, (rows // side, 2 * side * side))
    return weights
