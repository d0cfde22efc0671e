"""A tower's config and weights, from whichever files have them."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import match_module
from jaxinfer.converters.weights import Weight, joined
from jaxinfer.errors import ModelError, OutOfReach
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.processors import other_than
from jaxinfer.models.registry import TOWERS
from jaxinfer.models.tower import Fields, TowerKind, table

log = logging.getLogger(__name__)


def kinds_of(family: Family) -> list[TowerKind]:
    return [TOWERS[name] for name in (family.tower, family.audio_tower) if name]


def configure(name: str, fields: Fields, source: Path) -> Any:
    require_fixed(kind := TOWERS[name], fields, source)
    given = {key: value for key, value in fields.items() if value is not None}
    try:
        return msgspec.convert({**kind.defaults, **given, "kind": name}, kind.config_type)
    except msgspec.ValidationError as error:
        raise ModelError(f"{source}: the {kind.modality} tower is not supported: {error}") from None


def require_fixed(kind: TowerKind, fields: Fields, source: Path) -> None:
    if other := other_than(kind.fixed, fields):
        raise ModelError(f"{source}: the {kind.modality} tower is not supported with {other}")


def processors(folder: Path | None) -> dict[str, Fields]:
    """From the files of transformers' processors, old and new."""
    every, image, video = (
        read_json(folder / f"{name}_config.json", optional=True) if folder else {}
        for name in ("processor", "preprocessor", "video_preprocessor")
    )
    return {
        "image": table(every, "image_processor") or image,
        "video": table(every, "video_processor") or video or image,
        "audio": table(every, "feature_extractor") or table(every, "audio_processor") or image,
    }


def match_tower(
    source: Path, config: Any, found: Mapping[str, Weight], names: Names
) -> dict[str, Weight]:
    kind = TOWERS[config.kind]
    return match_module(source, kind.model_type(config), without_spare(config, found), names)


def without_spare(config: Any, found: Mapping[str, Weight]) -> Mapping[str, Weight]:
    """Files may have weights that a tower of that config does not use."""
    if not (spare := TOWERS[config.kind].spare):
        return found
    return {name: weight for name, weight in found.items() if not re.search(spare(config), name)}


def with_tower(bundle: Bundle, config: Any, weights: Mapping[str, Weight]) -> Bundle:
    modality = TOWERS[config.kind].modality
    if (size := bundle.info.config["hidden_size"]) != config.out_hidden_size:
        raise ModelError(
            f"the {modality} tower is for a model of width {config.out_hidden_size}, "
            f"and {bundle.info.name} has {size}"
        )
    if any(weight.order is not None for weight in weights.values()):
        raise ModelError(f"the {modality} tower is in activation order")
    return joined(bundle, weights, f"{modality}.").with_info(
        **{modality: msgspec.to_builtins(config)}
    )


def without_tower(bundle: Bundle, modality: str, error: ModelError) -> Bundle:
    """The text model runs without. Whoever asks for the tower later is told why it is not there."""
    if isinstance(error, OutOfReach):  # it may pass, and a conversion is kept
        raise error
    log.warning("The %s tower is left out: %s", modality, error)
    return bundle.with_info(left_out=bundle.info.left_out | {modality: str(error)})
