"""T5 and Flan-T5: text to text. Positions are only a bias of the scores, by distance."""

import math
from dataclasses import replace
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.attention import Attention, CrossAttention
from jaxinfer.layers.basic import MLP, Axis, GatedMLP, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.sharding import Partition, Sharded, Sharder, ShardSpec, shard_heads
from jaxinfer.layers.weights import declare
from jaxinfer.models.decoder import HeadDim, Positive, Size
from jaxinfer.models.encoder_decoder import Encoder, EncoderDecoder, Layers
from jaxinfer.models.family import Family
from jaxinfer.models.gemma3 import GEGLU
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task
from jaxinfer.ops import Input

_LONGEST_SOURCE, _LONGEST_TARGET = 4096, 1024  # the model sets no limit, but was trained on 512


class T5Config(Struct, frozen=True, forbid_unknown_fields=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    head_dim: HeadDim
    num_hidden_layers: Layers
    encoder_layers: Layers
    buckets: Annotated[int, Meta(ge=4, le=1024)]
    max_distance: Annotated[int, Meta(ge=2, le=2**20)]
    epsilon: Positive
    is_gated: bool  # with GELU, or else it has a plain ReLU
    scales_outputs: bool
    tie_word_embeddings: bool = True
    max_source_positions: Size = _LONGEST_SOURCE
    max_position_embeddings: Size = _LONGEST_TARGET

    def __post_init__(self) -> None:
        if self.max_distance <= self.buckets // 2:
            raise ValueError("relative_attention_max_distance is too short for the buckets")

    @property
    def hidden(self) -> Axis:
        return "hidden", self.hidden_size


class RelativeBias(Sharded):
    """A number for each head and bucket. Near distances have a bucket each, and far ones share."""

    def __init__(self, c: T5Config, *, causal: bool) -> None:
        self.weight = declare(("bucket_heads", c.buckets * c.num_attention_heads))
        self.config, self.causal = c, causal

    def shard(self, sharder: Sharder) -> ShardSpec:
        count = self.config.num_attention_heads
        heads, _ = shard_heads(sharder.ranks.tp, sharder.adp_groups, count, count)
        return {"bucket_heads": Partition.end_to_end([heads] * self.config.buckets)}

    def added_to(self, step: ForwardContext) -> ForwardContext:
        c, ahead = self.config, np.arange(-step.reach, step.reach)
        each = c.buckets if self.causal else c.buckets // 2  # for one direction
        distance, near = np.maximum(-ahead, 0) if self.causal else abs(ahead), each // 2
        growth = np.log(np.float32(np.maximum(distance, 1)) / near) / math.log(
            c.max_distance / near
        )
        far = np.minimum(near + (growth * (each - near)).astype(int), each - 1)
        buckets = np.where(distance < near, distance, far) + each * (ahead > 0) * (not self.causal)
        return replace(
            step, bias=jnp.asarray(self.weight.get_value()).reshape(c.buckets, -1)[buckets].T
        )


class Block(nnx.Module):
    """A decoder's block is the causal one."""

    def __init__(self, c: T5Config, layer: int, *, causal: bool) -> None:
        def attention(kind: type[Attention]) -> Any:
            kv = PagedKV(layer, c.num_attention_heads, c.head_dim, causal=causal)
            plain: dict[str, Any] = {
                "qkv_bias": False,
                "output_bias": False,
                "qk_norm_epsilon": None,
            }
            return kind(c.hidden, kv.kv_heads, kv, scale=1.0, **plain)

        self.self_attn_norm, self.self_attn = RMSNorm(c.hidden, c.epsilon), attention(Attention)
        self.encoder_attn_norm = RMSNorm(c.hidden, c.epsilon) if causal else None
        self.encoder_attn = attention(CrossAttention) if causal else None
        self.mlp_norm, inner = RMSNorm(c.hidden, c.epsilon), ("mlp", c.intermediate_size)
        self.mlp: Any = (
            GatedMLP(c.hidden, inner, gating=GEGLU)
            if c.is_gated
            else MLP(c.hidden, inner, bias=False, activation="relu")
        )

    def __call__(self, x: Array, step: ForwardContext) -> Array:
        x += step.ranks.all_reduce(self.self_attn(self.self_attn_norm.of(x), None, step))
        if self.encoder_attn and self.encoder_attn_norm:
            x += step.ranks.all_reduce(self.encoder_attn(self.encoder_attn_norm.of(x), None, step))
        return x + step.ranks.all_reduce(self.mlp(self.mlp_norm.of(x), step))


class T5(EncoderDecoder):
    def __init__(self, c: T5Config) -> None:
        super().__init__(c, (Block(c, layer, causal=True) for layer in range(c.num_hidden_layers)))
        self.encoder = Encoder(Block(c, 0, causal=False) for _ in range(c.encoder_layers))
        self.source_bias, self.bias = RelativeBias(c, causal=False), RelativeBias(c, causal=True)
        self.source_norm, self.norm = RMSNorm(c.hidden, c.epsilon), RMSNorm(c.hidden, c.epsilon)
        self.gain = c.hidden_size**-0.5 if c.scales_outputs else 1.0

    def encode(self, values: Array, step: ForwardContext) -> Array:
        x = self.encoder.through(self.embed(values, step), self.source_bias.added_to(step))
        return self.source_norm(x, step)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        return self.through(x, self.bias.added_to(step))

    def normed(self, hidden: Array, step: ForwardContext) -> Input:
        return self.norm.of(hidden)

    def logits(self, hidden: Array, step: ForwardContext) -> Array:
        return super().logits(hidden, step) * self.gain


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, `tie_word_embeddings` also says whether the output is scaled."""
    kind = config.get("feed_forward_proj", "relu")
    activation = {"relu": "relu", "gated-gelu": "gelu_new"}.get(kind)
    if config.get("dense_act_fn", activation) != activation or not activation:
        raise ValueError(f"feed_forward_proj {kind!r} with that dense_act_fn is not supported")
    is_tied = config.get("tie_word_embeddings", True)
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["d_model"],
        "intermediate_size": config["d_ff"],
        "num_attention_heads": config["num_heads"],
        "head_dim": config["d_kv"],
        "num_hidden_layers": config.get("num_decoder_layers") or config["num_layers"],
        "encoder_layers": config["num_layers"],
        "buckets": config.get("relative_attention_num_buckets", 32),
        "max_distance": config.get("relative_attention_max_distance", 128),
        "epsilon": config.get("layer_norm_epsilon", 1e-6),
        "is_gated": kind != "relu",
        "scales_outputs": config.get("scale_decoder_outputs", is_tied),
        "tie_word_embeddings": not {"lm_head.weight", "output.weight"}
        & {*config.get("tensor_names", ())}
        or is_tied,
    }


def _safetensors_names() -> Names:
    names = {"embed_tokens": "shared", "lm_head": "lm_head"}
    for ours, own, stack, last in [("", "", "decoder", 2), ("encoder.", "source_", "encoder", 1)]:
        names[f"{own}norm"] = f"{stack}.final_layer_norm"
        names[f"{own}bias"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        block = {
            f"{x}_norm": f"{n}.layer_norm"
            for x, n in [("self_attn", 0), ("encoder_attn", 1), ("mlp", last)]
        }
        block |= {f"self_attn.{x}_proj": f"0.SelfAttention.{x}" for x in "qkvo"}
        block |= {f"encoder_attn.{x}_proj": f"1.EncDecAttention.{x}" for x in "qkvo"}
        block |= {
            f"mlp.{x}_proj": f"{last}.DenseReluDense.{its}"
            for x, its in [("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")]
        }
        names |= {
            f"{ours}layers.{{}}.{x}": f"{stack}.block.{{}}.layer.{its}" for x, its in block.items()
        }
    return Names(
        names,
        unused=r"EncDecAttention\.relative_attention_bias",
        renamed={r"\.wi\.": ".wi_1."},
        copies={f"{x}coder.embed_tokens.weight": "shared.weight" for x in ("en", "de")},
    )


def _gguf_names() -> Names:
    names = {"embed_tokens": "token_embd", "lm_head": "output"}
    block = {
        "self_attn_norm": "attn_norm",
        "encoder_attn_norm": "cross_attn_norm",
        "mlp_norm": "ffn_norm",
    }
    block |= {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkvo"}
    block |= {f"encoder_attn.{x}_proj": f"cross_attn_{x}" for x in "qkvo"}
    block |= {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}
    for ours, own, stack in [("", "", "dec"), ("encoder.", "source_", "enc")]:
        names |= {f"{own}norm": f"{stack}.output_norm", f"{own}bias": f"{stack}.blk.0.attn_rel_b"}
        names |= {f"{ours}layers.{{}}.{x}": f"{stack}.blk.{{}}.{its}" for x, its in block.items()}
    return Names(names)


FAMILY: Family = Family(
    "t5",
    T5Config,
    T5,
    read_config,
    _safetensors_names(),
    _gguf_names(),
    task=Task.SEQ2SEQ,
    spare=lambda _: "cross_attn_rel_b",
)
