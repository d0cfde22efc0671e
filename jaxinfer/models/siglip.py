"""SigLIP as a vision tower, for square pictures of one size. A token stands for a square of
patches, which SmolVLM puts side by side and Gemma 3 averages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Struct
from numpy.typing import NDArray

from jaxinfer.layers.basic import Embedding, LayerNorm, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.vision_block import Block
from jaxinfer.models.names import PLUS_ONE, Names
from jaxinfer.models.processors import HALVES, Colour, Spread, colours, normalized, stated
from jaxinfer.models.tower import Fields, Packed, Size, Small, Tower, TowerKind, table

_EPSILON = 1e-6


class SiglipConfig(Struct, frozen=True):
    """The defaults are those of transformers for SigLIP."""

    kind: Literal["idefics3", "gemma3"]
    out_hidden_size: Size
    merge_size: Small  # patches along a token's side
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Small = 12
    num_attention_heads: Small = 12
    image_size: Size = 224
    patch_size: Small = 16
    image_mean: Colour = HALVES["image_mean"]
    image_std: Spread = HALVES["image_std"]
    resample: Literal[0, 1, 2, 3, 4, 5] = 2  # Pillow's number for a filter
    longest_edge: Size = 1456  # to which SmolVLM scales a picture first
    do_image_splitting: bool = True

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is no multiple of num_attention_heads")
        if self.image_size // self.patch_size % self.merge_size or not self.side:
            raise ValueError("a picture's patches do not make up whole tokens")

    @property
    def side(self) -> int:
        """In tokens."""
        return self.image_size // self.patch_size // self.merge_size


class Siglip(Tower, Replicated):
    config: SiglipConfig

    def __init__(self, config: SiglipConfig) -> None:
        self.config = c = config
        self.most_tokens = self.least_tokens = c.side**2
        self.patches, hidden = (c.side * c.merge_size) ** 2, ("hidden", c.hidden_size)
        self.patch_embedding = Linear(("kernel", 3 * c.patch_size**2), hidden, bias=True)
        self.position_embedding = Embedding(hidden, ("positions", self.patches))
        inner, layers = ("mlp", c.intermediate_size), range(c.num_hidden_layers)
        kv = PagedKV(0, c.num_attention_heads, c.hidden_size // c.num_attention_heads, causal=False)
        self.layers = nnx.List([Block(hidden, inner, kv, is_gated=False) for _ in layers])
        self.post_layernorm = LayerNorm(hidden, _EPSILON)

    @property
    def kv(self) -> PagedKV:
        return self.layers[0].attn.cache

    def token_bytes(self, attention: int) -> int:
        c = self.config
        return 4 * c.merge_size**2 * (4 * c.hidden_size + max(attention, 2 * c.intermediate_size))

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        return [np.zeros((self.patches, self.patch_embedding.inputs[1]), np.uint8)]

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        return Packed([patches], np.arange(tokens))

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, step = self.config, replace(step, count=jnp.int32(self.patches))
        step = EncoderContext.over(self.patches, step, layout)
        mean, spread = (np.repeat(x, c.patch_size**2) for x in (c.image_mean, c.image_std))
        x = self.patch_embedding(normalized(inputs[0], mean, spread), step)
        x += self.position_embedding.lookup(jnp.arange(self.patches), step)
        for layer in self.layers:
            x = layer(x, None, step)
        squares = self.post_layernorm(x).reshape(c.side, c.merge_size, c.side, c.merge_size, -1)
        squares = squares.swapaxes(1, 2).reshape(self.most_tokens, c.merge_size**2, -1)
        return self.merge(squares, replace(step, count=jnp.int32(self.most_tokens)))[:, None]

    def merge(self, squares: Array, step: LayerContext) -> Array:
        """From [tokens, patches, hidden]."""
        raise NotImplementedError


class SmolVision(Siglip):
    def __init__(self, c: SiglipConfig) -> None:
        super().__init__(c)
        joined = "features", c.merge_size**2 * c.hidden_size
        self.projection = Linear(joined, ("features", c.out_hidden_size))

    def merge(self, squares: Array, step: LayerContext) -> Array:
        return self.projection(squares.reshape(len(squares), -1), step)


class Gemma3Vision(Siglip):
    is_seen_whole = True

    def __init__(self, c: SiglipConfig) -> None:
        super().__init__(c)
        self.norm = RMSNorm(hidden := ("hidden", c.hidden_size), _EPSILON)
        self.projection = Linear(hidden, ("features", c.out_hidden_size))

    def merge(self, squares: Array, step: LayerContext) -> Array:
        return self.projection(self.norm.of(squares.mean(axis=1)), step)


def _fields(config: Fields, image: Fields) -> Fields:
    width = {"out_hidden_size": table(config, "text_config").get("hidden_size")}
    own = table(config, "vision_config")
    return stated(image, "resample", "do_resize") | colours(image, HALVES) | own | width


def _read_smol_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    image, usual = processors["image"], {"hidden_size": 1152, "num_attention_heads": 16}
    fields = usual | {"patch_size": 32, "resample": 1} | _fields(config, image)
    size = fields.get("image_size", 224)
    return (
        fields
        | stated(image, "do_image_splitting")
        | {
            "merge_size": config.get("scale_factor", 2),
            "longest_edge": table(image, "size").get("longest_edge"),
            "fits_its_pictures": table(image, "max_image_size").get("longest_edge", size) == size,
        }
    )


def _read_gemma_config(config: Fields, processors: Mapping[str, Fields]) -> Fields:
    fields = _fields(config, image := processors["image"]) | stated(image, "do_pan_and_scan")
    size, tokens = fields.get("image_size", 224), config.get("mm_tokens_per_image", 256)
    sizes = size, fields.get("patch_size", 16), tokens
    is_sound = all(isinstance(n, int) and n > 0 for n in sizes)
    return fields | {
        "merge_size": is_sound and size // sizes[1] // math.isqrt(tokens),
        "fits_its_pictures": all(side == size for side in table(image, "size").values() if side),
    }


_IN_A_LAYER = {"norm1": "layer_norm1", "norm2": "layer_norm2", "attn.o_proj": "self_attn.out_proj"}
_IN_A_LAYER |= {f"attn.{x}_proj": f"self_attn.{x}_proj" for x in "qkv"}
_IN_A_LAYER |= {"mlp.up_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"}
_NAMES = Names({f"{x}_embedding": f"embeddings.{x}_embedding" for x in ("patch", "position")})
_NAMES = _NAMES.in_layers("encoder.layers.{}.", _IN_A_LAYER)
_FIXED = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": _EPSILON, "do_resize": True}
_FIXED |= {"fits_its_pictures": True, "do_pan_and_scan": False}

SMOL: TowerKind = TowerKind(
    "idefics3",
    "vision",
    SiglipConfig,
    SmolVision,
    _read_smol_config,
    r"(model\.)?(vision_model|connector)\.",
    _NAMES.extended({"projection": "modality_projection.proj"}),
    fixed=_FIXED,
)
GEMMA3: TowerKind = TowerKind(
    "gemma3",
    "vision",
    SiglipConfig,
    Gemma3Vision,
    _read_gemma_config,
    r"(model\.)?(vision_tower\.(vision_model\.)?|multi_modal_projector\.)",
    _NAMES.extended(
        {"norm": "mm_soft_emb_norm", "projection.weight": "mm_input_projection_weight"},
        transposed=("mm_input_projection_weight",),
        values={"mm_soft_emb_norm": PLUS_ONE},
    ),
    fixed=_FIXED,
    spare=lambda _: r"^head\.",
)
