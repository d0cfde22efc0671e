"""The sizes of Qwen's vision towers, and where transformers' files have them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jaxinfer.layers.rope import Factor
from jaxinfer.models.tower import BICUBIC, RESIZED_AND_RESCALED, Fields, Size, Small, table

Pixels = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]  # the least and the most
Colour = tuple[float, float, float]


class VisionConfig(Struct, frozen=True):
    kind: Literal["qwen2.5", "qwen3"]
    depth: Small
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    out_hidden_size: Size
    patch_size: Small
    image_mean: Colour
    image_std: Colour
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
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "image_pixels": (56 * 56, 16384 * 28 * 28),
        "video_pixels": (128 * 28 * 28, 768 * 28 * 28),
        "mrope_section": (16, 24, 24),
    },
    "qwen3": {
        "patch_size": 16,
        "image_mean": (0.5, 0.5, 0.5),
        "image_std": (0.5, 0.5, 0.5),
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
PROCESSING = RESIZED_AND_RESCALED | BICUBIC | {"do_normalize": True}


def stated_fields(config_json: Fields) -> Fields:
    """Those that a config.json has."""
    text = config_json | table(config_json, "text_config")
    rope = table(text, "rope_scaling") or table(text, "rope_parameters")
    stated = table(config_json, "vision_config")
    usual = (
        _USUAL.get(str(config_json.get("model_type")).removesuffix("_moe"), {}) if stated else {}
    )
    stated = stated | {ours: stated[alias] for alias, ours in _ALIASES.items() if alias in stated}
    stated |= table(stated, "rope_scaling") or table(stated, "rope_parameters")
    return usual | stated | {"mrope_section": rope.get("mrope_section")}


def read_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    image, video = processors["image"], processors["video"] or processors["image"]
    colours = {key: image.get(key) for key in ("image_mean", "image_std", *PROCESSING)}
    pixels = {"image_pixels": _pixels(image), "video_pixels": _pixels(video)}
    return stated_fields(config) | colours | pixels


def _pixels(processor: Fields) -> tuple[Any, Any] | None:
    size = table(processor, "size")
    least = processor.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels")
    most = processor.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels")
    return (least, most) if least and most else None
