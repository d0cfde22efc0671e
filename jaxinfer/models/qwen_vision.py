"""The vision towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. Each sees one frame at a time."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import MLP, Axis, Embedding, GatedMLP, LayerNorm, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.rope import Angles, Plain
from jaxinfer.layers.step import Step
from jaxinfer.models.names import Names

PREFIX = "vision."  # of its tensors in a checkpoint

Size = Annotated[int, Meta(ge=1, le=2**16)]
Small = Annotated[int, Meta(ge=1, le=128)]
Pixels = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]  # the least and the most
Colour = tuple[float, float, float]

_EPSILON = 1e-6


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


def _norm(config: VisionConfig, axis: Axis) -> RMSNorm | LayerNorm:
    return (RMSNorm if config.is_windowed else LayerNorm)(axis, _EPSILON)


def _normed(norm: RMSNorm | LayerNorm, x: Array, step: Step) -> Array:
    return norm(x, step) if isinstance(norm, RMSNorm) else norm(x)


class Block(nnx.Module):
    def __init__(self, c: VisionConfig, layer: int) -> None:
        hidden, inner = ("hidden", c.hidden_size), ("mlp", c.intermediate_size)
        is_local = c.is_windowed and layer not in c.fullatt_block_indexes
        window = (c.window_size // c.token_side) ** 2 * c.token_patches if is_local else None
        kv = PagedKV(0, c.num_heads, c.hidden_size // c.num_heads, window, causal=False)
        self.norm1 = _norm(c, hidden)
        self.attn = Attention(
            hidden, c.num_heads, kv, qkv_bias=True, output_bias=True, qk_norm_epsilon=None
        )
        self.norm2 = _norm(c, hidden)
        self.mlp = GatedMLP(hidden, inner, bias=True) if c.is_windowed else MLP(hidden, inner)

    def __call__(self, x: Array, angles: Angles, step: Step) -> Array:
        x = x + step.ranks.total(self.attn(_normed(self.norm1, x, step), angles, step))
        return x + step.ranks.total(self.mlp(_normed(self.norm2, x, step), step))


class Merger(nnx.Module):
    """From the patches of a token to its embedding."""

    def __init__(self, c: VisionConfig, *, norms_together: bool) -> None:
        self.patches, joined = c.token_patches, ("features", c.token_patches * c.hidden_size)
        self.norm = _norm(c, joined if norms_together else ("hidden", c.hidden_size))
        self.linear_fc1 = Linear(joined, joined, bias=True)
        self.linear_fc2 = Linear(joined, ("hidden", c.out_hidden_size), bias=True)
        self.norms_together = norms_together

    def __call__(self, x: Array, step: Step) -> Array:
        shape = len(x) // self.patches, -1
        x = _normed(self.norm, x.reshape(shape) if self.norms_together else x, step).reshape(shape)
        step = replace(step, count=step.count // self.patches)
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x, step), approximate=False), step)


class Tower(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config = c = config
        hidden, positions = ("hidden", c.hidden_size), ("positions", c.num_position_embeddings)
        self.patch_embed = Linear(("pixels", c.patch_values), hidden, bias=not c.is_windowed)
        self.pos_embed = None if c.is_windowed else Embedding(hidden, positions)
        self.blocks = nnx.List([Block(c, layer) for layer in range(c.depth)])
        self.merger = Merger(c, norms_together=False)
        deep = [Merger(c, norms_together=True) for _ in c.deepstack_visual_indexes]
        self.deepstack_merger_list = nnx.List(deep)

    @property
    def outputs(self) -> int:
        """For each token: its embedding, and what is added after each of the first text layers."""
        return 1 + len(self.deepstack_merger_list)

    def places(self, rows: int, columns: int) -> NDArray[np.int32]:
        """[3, patches] the row, column and window of each patch of a frame of so many tokens."""
        c, merge = self.config, self.config.spatial_merge_size
        row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        side = c.window_size // c.token_side if c.is_windowed else max(rows, columns)
        window = row // side * columns + column // side
        return np.array([row * merge + down, column * merge + across, window], np.int32)

    def __call__(self, patches: Array, places: Array, size: Array, step: Step) -> Array:
        """From bytes in the order of their windows. `size` is the frame's, in patches."""
        c = self.config
        mean, spread = (
            np.array(x, np.float32).repeat(c.patch_values // 3) for x in (c.image_mean, c.image_std)
        )
        x = self.patch_embed((patches.astype(jnp.float32) / 255 - mean) / spread, step)
        if self.pos_embed:
            x += self._interpolated(self.pos_embed, places, size, step)
        halves = (Plain().angles(axis, c.hidden_size // c.num_heads // 2) for axis in places[:2])
        angles, deep = Angles(*map(jnp.hstack, zip(*halves, strict=True))), []
        mergers = dict(zip(c.deepstack_visual_indexes, self.deepstack_merger_list, strict=True))
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, step)
            deep += [mergers[layer](x, step)] if layer in mergers else []
        return jnp.stack([self.merger(x, step), *deep], axis=1)

    def _interpolated(self, table: Embedding, places: Array, size: Array, step: Step) -> Array:
        """The learned square of positions, stretched over the frame."""
        side = math.isqrt(self.config.num_position_embeddings)
        at = places[:2].astype(jnp.float32) * (side - 1) / jnp.maximum(size - 1, 1)[:, None]
        total: Any = 0
        for corner in np.ndindex(2, 2):
            near = jnp.floor(at) + np.array(corner)[:, None]
            row, column = near.astype(jnp.int32).clip(0, side - 1)
            share = (1 - jnp.abs(at - near)).prod(axis=0)
            total += share[:, None] * table.lookup(row * side + column, step)
        return total


_SHARED = {
    "patch_embed": "patch_embed.proj",
    **{f"blocks.{{}}.attn.{x}_proj": "blocks.{}.attn.qkv" for x in "qkv"},
    "blocks.{}.attn.o_proj": "blocks.{}.attn.proj",
}
SAFETENSORS_NAMES = {
    "qwen2.5": Names(
        _SHARED
        | {"merger.norm": "merger.ln_q"}
        | {"merger.linear_fc1": "merger.mlp.0", "merger.linear_fc2": "merger.mlp.2"}
    ),
    "qwen3": Names(
        _SHARED
        | {"blocks.{}.mlp.up_proj": "blocks.{}.mlp.linear_fc1"}
        | {"blocks.{}.mlp.down_proj": "blocks.{}.mlp.linear_fc2"}
    ),
}
GGUF_NAMES = Names(
    {
        "patch_embed": "v.patch_embd",
        "pos_embed": "v.position_embd",
        **{f"blocks.{{}}.norm{n}": f"v.blk.{{}}.ln{n}" for n in (1, 2)},
        **{f"blocks.{{}}.attn.{x}_proj": f"v.blk.{{}}.attn_{x}" for x in "qkv"},
        "blocks.{}.attn.o_proj": "v.blk.{}.attn_out",
        **{f"blocks.{{}}.mlp.{x}_proj": f"v.blk.{{}}.ffn_{x}" for x in ("gate", "up", "down")},
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        "deepstack_merger_list.{}.norm": "v.deepstack.{}.norm",
        **{f"deepstack_merger_list.{{}}.linear_fc{n}": f"v.deepstack.{{}}.fc{n}" for n in (1, 2)},
    },
    joined={
        f"attn_qkv.{leaf}": tuple(f"attn_{x}.{leaf}" for x in "qkv") for leaf in ("weight", "bias")
    },
)
