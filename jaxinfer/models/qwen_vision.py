"""The vision towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. Each sees one frame at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from jaxinfer.layers.basic import Axis, Embedding, LayerNorm, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import ForwardContext, LayerContext
from jaxinfer.layers.rope import Angles, Plain
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.vision_block import Block, normed
from jaxinfer.models.names import Names
from jaxinfer.models.processors import normalized
from jaxinfer.models.qwen_vision_config import DEFAULTS, PROCESSING, VisionConfig, read_config
from jaxinfer.models.tower import Packed, Tower, TowerKind


def _norm(config: VisionConfig, axis: Axis) -> RMSNorm | LayerNorm:
    return (RMSNorm if config.is_windowed else LayerNorm)(axis, 1e-6)


def _block(c: VisionConfig, layer: int) -> Block:
    is_local = c.is_windowed and layer not in c.fullatt_block_indexes
    window = (c.window_size // c.token_side) ** 2 * c.token_patches if is_local else None
    kv = PagedKV(0, c.num_heads, c.hidden_size // c.num_heads, window, causal=False)
    return Block(
        ("hidden", c.hidden_size), ("mlp", c.intermediate_size), kv, is_gated=c.is_windowed
    )


class Merger(Replicated):
    """From the patches of a token to its embedding."""

    def __init__(self, c: VisionConfig, *, norms_together: bool) -> None:
        self.patches, joined = c.token_patches, ("features", c.token_patches * c.hidden_size)
        self.norm = _norm(c, joined if norms_together else ("hidden", c.hidden_size))
        self.linear_fc1 = Linear(joined, joined, bias=True)
        self.linear_fc2 = Linear(joined, ("hidden", c.out_hidden_size), bias=True)
        self.norms_together = norms_together

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        shape = len(x) // self.patches, -1
        x = normed(self.norm, x.reshape(shape) if self.norms_together else x, step).reshape(shape)
        step = replace(step, count=step.count // self.patches)
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x, step), approximate=False), step)


class QwenVision(Tower, Replicated):
    config: VisionConfig
    shrinks = True

    def __init__(self, config: VisionConfig) -> None:
        self.config = c = config
        hidden, positions = ("hidden", c.hidden_size), ("positions", c.num_position_embeddings)
        self.patch_embed = Linear(("kernel", c.patch_values), hidden, bias=not c.is_windowed)
        self.pos_embed = None if c.is_windowed else Embedding(hidden, positions)
        self.blocks = nnx.List([_block(c, layer) for layer in range(c.depth)])
        self.merger = Merger(c, norms_together=False)
        deep = [Merger(c, norms_together=True) for _ in c.deepstack_visual_indexes]
        self.deepstack_merger_list = nnx.List(deep)
        self.outputs = 1 + len(deep)
        least, most = (
            max(x) // c.token_side**2 for x in zip(c.image_pixels, c.video_pixels, strict=True)
        )
        # Enlarging rounds up each side, and one may be 200 times the other.
        self.most_tokens = max(most, least + 15 * math.isqrt(least + 1) + 1)

    @property
    def kv(self) -> PagedKV:
        return self.blocks[0].attn.cache

    @property
    def rope_axes(self) -> tuple[int, ...]:
        return self.config.rope_axes(256)

    def token_bytes(self, attention: int) -> int:
        c = self.config
        floats = 3 * c.hidden_size + max(attention, 3 * c.intermediate_size)
        return c.token_patches * (c.patch_values + 4 * floats)

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        patches = np.zeros((self.config.token_patches, self.config.patch_values), np.uint8)
        return self.pack(patches, (1, 1), tokens).inputs

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        """Puts them in the order of their windows. The sizes are rows and columns of tokens."""
        c, merge = self.config, self.config.spatial_merge_size
        row, column, down, across = np.indices((*sizes, merge, merge)).reshape(4, -1)
        side = c.window_size // c.token_side if c.is_windowed else max(sizes)
        window = row // side * sizes[1] + column // side
        places = np.array([row * merge + down, column * merge + across, window], np.int32)
        order = np.argsort(window, kind="stable")
        padded = np.pad(order, (0, tokens * c.token_patches - len(order)))
        inputs = patches[padded], places[:, padded], merge * np.array(sizes, np.int32)
        return Packed(inputs, np.argsort(order[:: c.token_patches]))

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        c, (patches, places, size) = self.config, inputs
        step = EncoderContext.over(len(patches), replace(step, count=size.prod()), layout)
        step = replace(step, windows=places[2])
        mean, spread = (np.repeat(x, c.patch_values // 3) for x in (c.image_mean, c.image_std))
        x = self.patch_embed(normalized(patches, mean, spread), step)
        if self.pos_embed:
            x += self._interpolated(self.pos_embed, places, size, step)
        rope = Plain(rope_theta=c.rope_theta)
        halves = (rope.angles(axis, c.hidden_size // c.num_heads // 2) for axis in places[:2])
        angles, deep = Angles(*map(jnp.hstack, zip(*halves, strict=True))), []
        mergers = dict(zip(c.deepstack_visual_indexes, self.deepstack_merger_list, strict=True))
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, step)
            deep += [mergers[layer](x, step)] if layer in mergers else []
        return jnp.stack([self.merger(x, step), *deep], axis=1)

    def _interpolated(
        self, table: Embedding, places: Array, size: Array, step: ForwardContext
    ) -> Array:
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
_NAMES = {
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
QWEN2_5, QWEN3 = (
    TowerKind(
        name,
        "vision",
        VisionConfig,
        QwenVision,
        partial(read_config, name),
        r"(model\.)?visual\.",
        _NAMES[name],
        DEFAULTS[name],
        {"hidden_act": activation} | PROCESSING,
    )
    for name, activation in [("qwen2.5", "silu"), ("qwen3", "gelu_pytorch_tanh")]
)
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
