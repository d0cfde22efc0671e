"""A vision tower's config and weights, from whichever files have them."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.checkpoint import Bundle
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import match_module
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.models.names import Names
from jaxinfer.models.qwen_vision import DEFAULTS, PREFIX, Tower, VisionConfig

Fields = dict[str, Any]

_ACTIVATIONS = {"qwen2.5": "silu", "qwen3": "gelu_pytorch_tanh"}
# transformers' defaults, which a config.json may leave out.
_QWEN3 = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
_EITHER = {"num_heads": 16, "out_hidden_size": 3584}
_USUAL: dict[str, Fields] = {
    "qwen2_5_vl": _EITHER | {"depth": 32, "intermediate_size": 3420, "tokens_per_second": 4},
    "qwen3_vl": {**_EITHER, **_QWEN3, "deepstack_visual_indexes": [8, 16, 24]},
    "qwen3_5": _EITHER | _QWEN3,
    "qwen4_exp": _EITHER | _QWEN3,
}


def configure(kind: str, fields: Fields, source: Path) -> VisionConfig:
    given = {key: value for key, value in fields.items() if value is not None}
    if given.get("hidden_act", _ACTIVATIONS[kind]) != _ACTIVATIONS[kind]:
        raise ModelError(f"{source}: the vision tower's {given['hidden_act']!r} is not supported")
    try:
        return msgspec.convert(DEFAULTS[kind] | given | {"kind": kind}, VisionConfig)
    except msgspec.ValidationError as error:
        raise ModelError(f"{source}: the vision tower is not supported: {error}") from None


def stated_fields(config_json: Fields) -> Fields:
    """Those that a config.json has."""
    text = config_json | _table(config_json, "text_config")
    rope = _table(text, "rope_scaling") or _table(text, "rope_parameters")
    stated = _table(config_json, "vision_config")
    usual = (
        _USUAL.get(str(config_json.get("model_type")).removesuffix("_moe"), {}) if stated else {}
    )
    return usual | stated | {"mrope_section": rope.get("mrope_section")}


def processor_fields(folder: Path) -> Fields:
    """From the files of transformers' processors, old and new."""
    both = read_json(folder / "processor_config.json", optional=True)
    image, video = (
        _table(both, f"{key}_processor") or read_json(folder / name, optional=True)
        for key, name in [
            ("image", "preprocessor_config.json"),
            ("video", "video_preprocessor_config.json"),
        ]
    )
    colours = {key: image.get(key) for key in ("image_mean", "image_std")}
    return colours | {"image_pixels": _pixels(image), "video_pixels": _pixels(video or image)}


def _pixels(processor: Fields) -> tuple[Any, Any] | None:
    size = _table(processor, "size")
    least = processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    return (least, most) if least and most else None


def _table(fields: Fields, key: str) -> Fields:
    return table if isinstance(table := fields.get(key), dict) else {}


def match_tower(
    source: Path, config: VisionConfig, found: Mapping[str, Weight], names: Names
) -> dict[str, Weight]:
    first, shape = names("patch_embed.weight"), (config.hidden_size, config.patch_values)
    if first in found and math.prod(found[first].shape) == math.prod(shape):  # a convolution's
        found = {**found, first: found[first].mapped(lambda values: values.reshape(shape), shape)}
    return match_module(source, Tower(config), found, names)


def with_tower(bundle: Bundle, config: VisionConfig, weights: Mapping[str, Weight]) -> Bundle:
    if (size := bundle.info.config["hidden_size"]) != config.out_hidden_size:
        raise ModelError(
            f"the vision tower is for a model of width {config.out_hidden_size}, "
            f"and {bundle.info.name} has {size}"
        )
    if any(weight.order is not None for weight in weights.values()):
        raise ModelError("the vision tower is in activation order")
    tower = dataclasses.replace(
        bundle,
        tensors={name: weight.info for name, weight in weights.items()},
        read_tensors=lambda: ((name, weight.read()) for name, weight in weights.items()),
    )
    return bundle.joined(tower, PREFIX).with_info(vision=msgspec.to_builtins(config))
