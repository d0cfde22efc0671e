"""GLM-5.3-Flash: three layers of the delta rule to each of sparse latent attention, on residual
streams that flow into each other. It has no positional encoding."""

from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, structs

from jaxinfer.layers.basic import GatedMLP
from jaxinfer.layers.experts import SigmoidMixtureOfExperts, SigmoidRouting
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.hyper_connections import SinkhornHyperConnection, Streams, apart
from jaxinfer.layers.latent_attention import Latent
from jaxinfer.layers.recurrent import KimiDeltaAttention
from jaxinfer.layers.sparse_attention import Index, IndexedLatentAttention
from jaxinfer.models import deepseek_v3, qwen3_moe
from jaxinfer.models.config_json import attending_layers, decoder_fields, require
from jaxinfer.models.decoder import Decoder, DecoderLayer, HybridConfig, Positive, Size, Taps
from jaxinfer.models.family import Family
from jaxinfer.models.names import EXP, Names
from jaxinfer.models.qwen3_5 import StateDim
from jaxinfer.ops import DeltaHeads, Gating, Input


class GLMConfig(HybridConfig, frozen=True, kw_only=True):
    latent: Latent
    index: Index
    linear_num_heads: Size
    linear_head_dim: StateDim
    linear_conv_kernel_dim: Taps
    linear_lower_bound: Annotated[float, Meta(lt=0)] | None
    hc_mult: Streams
    hc_eps: Positive
    hc_sinkhorn_iters: Annotated[int, Meta(ge=1, le=1000)]
    routed_scaling_factor: float
    swiglu_limit: Positive


class Layer(DecoderLayer):
    def __init__(self, c: GLMConfig, mixer: Any, mlp: Any) -> None:
        super().__init__(c, mixer, mlp)
        sizes = c.hidden, c.hc_mult, c.rms_norm_eps, c.hc_sinkhorn_iters, c.hc_eps
        self.attn_hc, self.ffn_hc = SinkhornHyperConnection(*sizes), SinkhornHyperConnection(*sizes)

    def __call__(self, x: Array, angles: object, step: ForwardContext) -> Array:
        x = self.attn_hc(x, lambda x: self.self_attn(self.input_layernorm.of(x), None, step), step)
        return self.ffn_hc(x, lambda x: self.mlp(self.post_attention_layernorm.of(x), step), step)


class GLM(Decoder):
    config: GLMConfig

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        self.streams = config.hc_mult

    def layer(self, layer: int) -> Layer:
        c, gating = self.config, Gating(limit=self.config.swiglu_limit)
        mlp: nnx.Module = GatedMLP(c.hidden, ("mlp", c.intermediate_size), gating=gating)
        if c.mixture and layer not in c.dense_layers:
            mixture = structs.replace(c.mixture, sigmoid=SigmoidRouting(c.routed_scaling_factor))
            mlp = SigmoidMixtureOfExperts(c.hidden, mixture, gating)
        return Layer(c, self.mixer(layer), mlp)

    def mixer(self, layer: int) -> nnx.Module:
        c, epsilon = self.config, self.config.rms_norm_eps
        if c.attends[layer]:
            return IndexedLatentAttention(
                layer, c.hidden, c.latent, c.index, epsilon, bias=c.output_bias
            )
        count, dim = c.linear_num_heads, c.linear_head_dim
        heads = DeltaHeads(count, count, dim, dim, decays_by_channel=True)
        taps, floor = c.linear_conv_kernel_dim, c.linear_lower_bound
        return KimiDeltaAttention(layer, c.hidden, heads, taps, epsilon, floor)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        layers = [partial(layer, angles=None, step=step) for layer in self.layers]
        return step.through(layers, jnp.tile(x, (1, self.streams)))

    def normed(self, hidden: Array, step: ForwardContext) -> Input:
        return self.norm.of(apart(hidden, self.streams).mean(axis=1))


_KEPT = {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "swiglu_limit": 10.0}
_KEPT |= {"routed_scaling_factor": 2.5}
_LINEAR = {  # with their keys in `linear_attn_config`, and their defaults
    "linear_num_heads": ("num_heads", 64),
    "linear_head_dim": ("head_dim", 128),
    "linear_conv_kernel_dim": ("short_conv_kernel_size", 4),
    "linear_lower_bound": ("gate_lower_bound", -5.0),
}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    _refuse_variants(config)
    layers, key_dim = range(config["num_hidden_layers"]), config["qk_nope_head_dim"]
    plain = {"head_dim": key_dim, "rope_parameters": None, "partial_rotary_factor": 1}
    fields = decoder_fields({"rms_norm_eps": 1e-5} | config | plain, trained_context=2**20)
    sparse = ("indexed_attention", "deepseek_sparse_attention")
    kinds = ["full_attention" if k in sparse else k for k in config.get("layer_types") or ()]
    mlps = config.get("mlp_layer_types") or ["dense"] * 3 + ["sparse"] * len(layers)
    usual = {"num_experts": config["n_routed_experts"], "norm_topk_prob": True}
    mixture = qwen3_moe.read_mixture(usual | config)
    fields |= {key: config.get(key, default) for key, default in _KEPT.items()}
    return (
        fields
        | _linear(config)
        | {
            "attends": attending_layers(
                config | {"layer_types": kinds}, "linear_attention", layers[3::4]
            ),
            "dense_layers": [layer for layer, kind in enumerate(mlps) if kind != "sparse"],
            "mixture": mixture
            | {"shared_size": mixture["size"] * config.get("n_shared_experts", 1)},
            "output_bias": config.get("attention_bias", False),
            "latent": deepseek_v3.read_latent(config),
            "index": {
                "heads": config.get("index_n_heads", 32),
                "dim": config["index_head_dim"],
                "block": config.get("index_kpool", 16),
                "budget": config.get("index_topk", 2048),
            },
        }
    )


def _linear(config: dict[str, Any]) -> dict[str, Any]:
    stated = config.get("linear_attn_config") or {}
    fields = {ours: stated.get(key, config.get(ours, x)) for ours, (key, x) in _LINEAR.items()}
    if stated and stated.get("safe_gate", True) and fields["linear_lower_bound"] is None:
        fields["linear_lower_bound"] = -5.0
    return fields


def _refuse_variants(config: dict[str, Any]) -> None:
    require(
        config,
        qk_rope_head_dim=0,
        n_group=1,
        index_kpool_always_select_tail=True,
        index_topk_freq=1,
    )
    if not config["q_lora_rank"]:
        raise ValueError("q_lora_rank must be set")
    if {"shared", "S"} & set(config.get("indexer_types") or config.get("index_topk_pattern") or ()):
        raise ValueError("layers that share an indexer are not supported")
    if config.get("n_shared_experts", 1) < 1:
        raise ValueError("n_shared_experts must be at least 1")


_IN_A_LAYER = {
    "self_attn.rate": "self_attn.A_log",
    "self_attn.bias": "self_attn.dt_bias",
    "self_attn.indexer.gate.weight": "self_attn.indexer.index_kpool_compress_gate",
    "self_attn.indexer.gate_bias": "self_attn.indexer.index_kpool_compress_ape",
    **{
        f"{branch}_hc.{leaf}": f"hc_{branch}_{leaf.removesuffix('.weight')}"
        for branch in ("attn", "ffn")
        for leaf in ("fn.weight", "base", "scale")
    },
}
SAFETENSORS_NAMES: Names = deepseek_v3.SAFETENSORS_NAMES.extended(
    {f"layers.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _IN_A_LAYER.items()},
    unused=r"^(model\.)?visual\.",
    values={"A_log$": EXP},
    parted={"self_attn.conv1d.weight": tuple(f"self_attn.{x}_conv1d.weight" for x in "qkv")},
)

FAMILY: Family = Family(
    "glm5_next",
    GLMConfig,
    GLM,
    read_config,
    SAFETENSORS_NAMES,
    aliases=("glm5_next_text",),
    spare=deepseek_v3.predictor_layer,
)
