"""What the files of transformers' processors have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from jaxinfer.errors import ModelError
from jaxinfer.models.tower import Fields

Colour = tuple[float, float, float]
Positive = Annotated[float, Meta(gt=0)]
Spread = tuple[Positive, Positive, Positive]

BICUBIC = {"resample": 3}
CLIP: Fields = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
HALVES: Fields = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
UNCHANGED: Fields = {"image_mean": (0.0, 0.0, 0.0), "image_std": (1.0, 1.0, 1.0)}
_SWITCHES = "do_normalize", "do_rescale"  # which a null turns off


def stated(processor: Fields, *keys: str) -> Fields:
    """Those of these keys, or of all, that are not null."""
    return {key: x for key, x in processor.items() if x is not None and key in (keys or [key])}


def other_than(fixed: Mapping[str, Any], fields: Fields) -> str | None:
    """The first key that has another value than the fixed one, with that value."""
    others = (key for key, value in stated(fields).items() if value != fixed.get(key, value))
    return next((f"{key} {fields[key]!r:.200}" for key in others), None)


def colours(processor: Fields, defaults: Fields) -> Fields:
    """The mean and the spread that do its rescaling and normalizing to pixels from 0 to 1."""
    given = defaults | stated(processor) | {k: processor[k] for k in _SWITCHES if k in processor}
    fields = {key: (given if given.get("do_normalize", True) else UNCHANGED)[key] for key in CLIP}
    factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
    if not isinstance(factor, int | float) or factor <= 0:
        raise ModelError(f"an image processor's rescale_factor cannot be {factor!r:.200}")
    scale = round(255 * factor, 7) or 255 * factor  # files round 1 / 255
    return {key: _divided(value, scale) for key, value in fields.items()}


def _divided(colour: Any, scale: float) -> Any:
    """What is no colour is left to be refused with the rest of the config."""
    values = colour if isinstance(colour, list | tuple) else [colour] * 3
    return tuple(x / scale if isinstance(x, int | float) else x for x in values)


def normalized(pixels: Any, mean: NDArray[Any], spread: NDArray[Any]) -> Any:
    """From bytes."""
    return (pixels.astype(np.float32) / 255 - mean.astype(np.float32)) / spread.astype(np.float32)
