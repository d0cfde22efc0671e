"""Qwen3.8 Flash Next and Qwen4: Qwen3.5's layers on gated residual streams, with an index for
attention. Those with experts may have n-gram embeddings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.hyper_connections import GatedHyperConnection, GatedMix, Streams
from jaxinfer.layers.ngrams import NGramGate, NGrams
from jaxinfer.layers.predictor import Predictor, StreamPredictor
from jaxinfer.layers.recurrent import GatedDeltaNet
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sparse_attention import Index, IndexedAttention, MeanIndexer
from jaxinfer.models import qwen3_5
from jaxinfer.models.decoder import Size, Taps
from jaxinfer.models.family import Family
from jaxinfer.models.names import PLUS_ONE
from jaxinfer.ops import Activation


class FlashNextConfig(qwen3_5.Qwen35Config, frozen=True, kw_only=True):
    streams: Streams
    stream_rank: Size
    linear_gate: Activation
    index: Index
    ngrams: tuple[NGrams, ...]
    ngram_taps: Taps

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.rotary_dim or self.head_dim) > self.index.dim:
            raise ValueError("RoPE turns more than indexer_head_dim")
        for table in self.ngrams:
            if table.layer >= len(self.attends) or self.attends[table.layer]:
                raise ValueError("ple_layer_ids must name layers of linear attention")
            if (self.ngram_taps - 1) * len(table.multipliers) >= 16:
                raise ValueError("the n-grams' convolution spans more than 16 tokens")


class Layer(nnx.Module):
    def __init__(self, c: FlashNextConfig, mixer: Any, mlp: Any, ple: NGramGate | None) -> None:
        self.ple, self.self_attn, self.mlp = ple, mixer, mlp
        self.attn_hyper_connection, self.mlp_hyper_connection = (
            GatedHyperConnection(c.hidden, c.streams, c.stream_rank, c.rms_norm_eps)
            for _ in range(2)
        )

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        x = x + self.ple(x, step) if self.ple else x
        x = self.attn_hyper_connection(x, lambda x: self.self_attn(x, angles, step), step)
        return self.mlp_hyper_connection(x, lambda x: self.mlp(x, step), step)

    def store_kv(self, x: Array, angles: Angles, step: ForwardContext) -> None:
        self.self_attn.store_kv(self.attn_hyper_connection.read(x, step)[0], angles, step)


class FlashNext(qwen3_5.Qwen35):
    config: FlashNextConfig

    def __init__(self, config: FlashNextConfig) -> None:
        super().__init__(config)
        self.streams, self.ngrams = config.streams, config.ngrams
        self.hyper_connection_mixer = self._mix()
        del self.norm

    def layer(self, layer: int) -> Layer:
        c = self.config
        sizes = c.hidden, c.streams, c.ngram_taps, c.rms_norm_eps
        gates = (NGramGate(table, *sizes) for table in c.ngrams if table.layer == layer)
        return Layer(c, self.mixer(layer), self.mlp(layer), next(gates, None))

    def mixer(self, layer: int) -> nnx.Module:
        c, epsilon = self.config, self.config.rms_norm_eps
        if not c.attends[layer]:
            sizes = c.hidden, c.linear_heads, c.linear_conv_kernel_dim, epsilon
            return GatedDeltaNet(layer, *sizes, c.linear_gate)
        attention, rotary = self.attention(layer, IndexedAttention), c.rotary_dim or c.head_dim
        attention.index_with(MeanIndexer(layer, c.hidden, c.index, rotary, epsilon))
        return attention

    def predictor(self) -> Predictor:
        c = self.config
        layer = self.layer(c.attends.index(True))
        return StreamPredictor(c.hidden, c.rms_norm_eps, layer, self._mix())

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        return super().__call__(jnp.tile(x, (1, self.streams)), positions, step)

    def normed(self, hidden: Array, step: ForwardContext) -> Array:
        return self.hyper_connection_mixer.read(hidden, step)[0]

    def _mix(self) -> GatedMix:
        c = self.config
        return GatedMix(c.hidden, c.streams, c.stream_rank, c.rms_norm_eps)


_DEFAULTS = {"hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4, "ngram_size": 3}
_DEFAULTS |= {"heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "partial_rotary_factor": 1}
_DEFAULTS |= {"num_experts_per_tok": 10}
_INDEX = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEX |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(_DEFAULTS | config, qwen3_5.read_expert_config)
    fields["mixture"]["normalize"] = config.get("norm_topk_prob", True)
    return fields


def _read_dense_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = _DEFAULTS | _INDEX | {"indexer_n_heads": 16}
    return _fields(usual | config | {"ple_layer_ids": None}, qwen3_5.read_config)


def _fields(
    config: dict[str, Any], read: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    kinds = [kind.replace("indexed", "full") for kind in config.get("layer_types") or ()]
    fields = read(config | {"layer_types": kinds})
    if config["indexer_kv_heads"] != 1:
        raise ValueError("indexer_kv_heads must be 1")
    return fields | {
        "streams": config["hc_count"],
        "stream_rank": config["hc_lowrank"],
        "linear_gate": config.get("output_gate_type") or "silu",
        "index": {
            "heads": config["indexer_n_heads"],
            "dim": config["indexer_head_dim"],
            "block": config["indexer_compress_ratio"],
            "budget": config["indexer_budget"],
        },
        "ngrams": [_ngrams(config, n - 1) for n in sorted(set(config.get("ple_layer_ids") or ()))],
        "ngram_taps": config["ple_conv_kernel_size"],
    }


def _ngrams(config: dict[str, Any], layer: int) -> dict[str, Any]:
    """The weights' files have the hashes. Any will do for random weights."""
    if (stored := config.get("integers")) is not None:
        module = f"model.layers.{layer}.ple.ple_embedding"
        names = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
        hashes = [stored[f"{module}.{name}"] for name in names]
    else:
        longest, size = config["ngram_size"], config["ngram_vocab_size_base"]
        heads = range(min((longest - 1) * config["heads_per_ngram"], 2**16))
        multipliers = [3 ** (20 + n) for n in range(min(longest, 9))]
        hashes = [multipliers, [size - head for head in heads], [size * head for head in heads]]
    end = config["eos_token_id"]
    return dict(zip(("multipliers", "sizes", "offsets"), hashes, strict=True)) | {
        "layer": layer,
        "width": config.get("ple_embed_dim") or config["hidden_size"],
        "boundary": end[0] if isinstance(end, list) else end,
    }


_NAMES = qwen3_5.SAFETENSORS_NAMES
FAMILY: Family = replace(
    qwen3_5.FAMILY,
    name="qwen4_exp",
    config_type=FlashNextConfig,
    model_type=FlashNext,
    read_config=read_config,
    safetensors_names=_NAMES.extended(
        {},
        values={**_NAMES.values, r"ple\.norm_": PLUS_ONE},
        integers=r"\.ple_embedding\.(layer_multipliers|ngram_heads_)",
        tables=r"model\.layers\.(\d+)\.ple\.ple_embedding\.ngram_embedding(?:\.shard_(\d+))?\.weight",
    ),
    mlx_names=None,
    gguf_names=None,
    gguf_predictor_names=None,
    aliases=("qwen4_exp_text",),
)
QWEN4: Family = replace(
    FAMILY, name="qwen4", read_config=_read_dense_config, aliases=("qwen4_text",)
)
QWEN4_MOE: Family = replace(
    FAMILY,
    name="qwen4_moe",
    read_config=lambda config: read_config(_INDEX | config),
    aliases=("qwen4_moe_text",),
)
