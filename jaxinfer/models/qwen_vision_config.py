"""The sizes of Qwen's vision towers, and where transformers' files have them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jaxinfer.layers.rope import Factor
from jaxinfer.models.processors import (
    BICUBIC,
    CLIP,
    HALVES,
    Colour,
    Spread,
    colours,
    other_than,
    stated,
)
from jaxinfer.models.tower import Fields, Size, Small, table

Pixels = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]  # the least and the most


class VisionConfig(Struct, frozen=True):
    kind: Literal["qwen2.5", "qwen3"]
    depth: Small
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    out_hidden_size: Size
    patch_size: Small
    image_mean: Colour
    image_std: Spread
    image_pixels: Pixels
    video_pixels: Pixels  # of each frame for Qwen2.5, and of all together for Qwen3
    mrope_section: tuple[int, int, int]  # the text model's frequencies for time, rows and columns
    temporal_patch_size: Small = 2
    spatial_merge_size: Small = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()
    window_size: Size = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: float = 2.0
    rope_theta: Factor = 10_000.0
    image_size: tuple[Size, Size] | None = None  # the height and width that all are given, if any
    # Of videos, by the names that their processor has.
    fps: Annotated[float, Meta(gt=0, le=1000)] = 2.0
    min_frames: Size = 4
    max_frames: Annotated[int, Meta(ge=1)] = 768
    num_frames: Size | None = None
    cap_pixels_per_frame: bool = False
    max_video_tokens: Annotated[int, Meta(ge=1)] = 768  # of a frame, but for Qwen2.5 of all
    video_refusal: str | None = None  # a setting of that processor which is not supported

    def __post_init__(self) -> None:
        if self.hidden_size % (4 * self.num_heads) or self.hidden_size > 256 * self.num_heads:
            raise ValueError("the size of a head must be a multiple of 4, and at most 256")
        if not all(0 <= layer < self.depth for layer in self.deepstack_visual_indexes):
            raise ValueError("deepstack_visual_indexes names a layer that is not there")
        if self.is_windowed and self.window_size < self.token_side:
            raise ValueError("window_size is less than a token")

    @property
    def is_windowed(self) -> bool:
        return self.kind == "qwen2.5"

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.spatial_merge_size

    @property
    def token_patches(self) -> int:
        return self.spatial_merge_size**2

    @property
    def patch_values(self) -> int:
        return 3 * self.temporal_patch_size * self.patch_size**2

    def rope_axes(self, frequencies: int) -> tuple[int, ...]:
        """The axis of position that each of the text model's frequencies follows."""
        sections = self.mrope_section
        if self.kind == "qwen3":
            return tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(frequencies))
        return tuple(int(n >= sections[0]) + (n >= sum(sections[:2])) for n in range(frequencies))


DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2.5": {
        "patch_size": 14,
        **CLIP,
        "max_video_tokens": 128_000,
        "image_pixels": (56 * 56, 16384 * 28 * 28),
        "video_pixels": (128 * 28 * 28, 768 * 28 * 28),
        "mrope_section": (16, 24, 24),
    },
    "qwen3": {
        "patch_size": 16,
        **HALVES,
        "image_pixels": (256 * 256, 4096 * 4096),
        "video_pixels": (64 * 64, 24576 * 32 * 32),
        "mrope_section": (24, 20, 20),
    },
}


# transformers' defaults, which a config.json may leave out.
_QWEN3 = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
_EITHER = {"num_heads": 16, "out_hidden_size": 3584}
_USUAL: dict[str, Fields] = {
    "qwen2_5_vl": _EITHER | {"depth": 32, "intermediate_size": 3420, "tokens_per_second": 4},
    "qwen3_vl": {**_EITHER, **_QWEN3, "deepstack_visual_indexes": [8, 16, 24]},
    "qwen3_5": _EITHER | _QWEN3,
    "qwen4_exp": _EITHER | _QWEN3,
}
_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}
PROCESSING = BICUBIC | {"do_resize": True}
# The defaults of transformers' processors, for what their files leave out.
_IMAGE_PIXELS = 56 * 56, 1280 * 28 * 28
_VIDEO_PIXELS = {
    "qwen2.5": DEFAULTS["qwen2.5"]["video_pixels"],
    "qwen3": (128 * 32**2, 768 * 32**2),
}
_SAMPLING = "fps min_frames max_frames num_frames cap_pixels_per_frame max_video_tokens"


def stated_fields(config_json: Fields) -> Fields:
    """Those that a config.json has."""
    text = config_json | table(config_json, "text_config")
    rope = table(text, "rope_scaling") or table(text, "rope_parameters")
    own = table(config_json, "vision_config")
    usual = _USUAL.get(str(config_json.get("model_type")).removesuffix("_moe"), {}) if own else {}
    own = own | {ours: own[alias] for alias, ours in _ALIASES.items() if alias in own}
    own |= table(own, "rope_scaling") or table(own, "rope_parameters")
    return usual | own | {"mrope_section": rope.get("mrope_section")}


def read_config(kind: str, config: Fields, processors: Mapping[str, Fields]) -> Fields:
    """With no processor's file, those of the published models are assumed."""
    fields, image, video = stated_fields(config), processors["image"], processors["video"]
    if image:
        fields |= stated(image, *PROCESSING) | colours(image, CLIP)
        fields["image_pixels"] = _pixels(image, _IMAGE_PIXELS)
    if video:
        sizing = stated(video, "size") if kind == "qwen3" else video
        fields |= stated(video, *_SAMPLING.split())
        fields["video_pixels"] = _pixels(sizing, _VIDEO_PIXELS[kind])
        usual = {key: DEFAULTS[kind][key] for key in CLIP}
        of_images = usual | stated(fields, *CLIP) | PROCESSING
        fields["video_refusal"] = other_than(of_images, video | colours(video, usual))
    return fields


def _pixels(processor: Fields, defaults: tuple[int, int]) -> tuple[Any, ...]:
    size = table(processor, "size")
    keys = ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")
    return tuple(
        processor.get(older) or size.get(newer) or size.get(older) or default
        for (older, newer), default in zip(keys, defaults, strict=True)
    )
