"""DeepSeek-V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and sigmoid-routed experts."""

import math
from dataclasses import replace
from typing import Any

from flax import nnx

from jaxinfer.layers.latent_attention import Latent, LatentAttention
from jaxinfer.layers.rope import Yarn
from jaxinfer.models import qwen3_moe
from jaxinfer.models.config_json import decoder_fields, require
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names

_LATENT_EPSILON = 1e-6  # whatever that of the other norms is


class DeepSeekConfig(DecoderConfig, frozen=True, kw_only=True):
    """`head_dim` is that of the rotary part."""

    latent: Latent


class DeepSeek(Decoder):
    config: DeepSeekConfig

    def mixer(self, layer: int) -> nnx.Module:
        c = self.config
        scale = (c.latent.key_dim + c.latent.rope_dim) ** -0.5
        if isinstance(c.rope, Yarn) and c.rope.mscale_all_dim:
            scale *= (1 + 0.1 * c.rope.mscale_all_dim * math.log(max(c.rope.factor, 1))) ** 2
        return LatentAttention(
            layer, c.hidden, c.latent, _LATENT_EPSILON, scale, bias=c.output_bias
        )


def read_latent(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "heads": config["num_attention_heads"],
        "query_rank": config["q_lora_rank"],
        "rank": config["kv_lora_rank"],
        "key_dim": config["qk_nope_head_dim"],
        "value_dim": config["v_head_dim"],
    }


def read_mixture(config: dict[str, Any]) -> dict[str, Any]:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    usual = {"num_experts": config.get("n_routed_experts"), "norm_topk_prob": True}
    mixture = qwen3_moe.read_mixture(usual | config)
    routing = {"groups": config.get("n_group", 1), "chosen_groups": config.get("topk_group", 1)}
    return mixture | {
        "shared_size": mixture["size"] * config.get("n_shared_experts", 1),
        "sigmoid": routing | {"gain": config.get("routed_scaling_factor", 1.0)},
    }


def _fields(config: dict[str, Any], trained_context: int) -> dict[str, Any]:
    require(config, num_key_value_heads=config["num_attention_heads"])
    rope_dim, layers = config["qk_rope_head_dim"], config["num_hidden_layers"]
    fields = decoder_fields(config | {"head_dim": rope_dim}, trained_context=trained_context)
    if fields["rope"].get("mscale_all_dim") and fields["rope"]["rope_type"] != "yarn":
        raise ValueError("mscale_all_dim needs yarn")
    rope = {"rope_dim": rope_dim, "rope_pairs_neighbours": config.get("rope_interleave", True)}
    return fields | {
        "output_bias": config.get("attention_bias", False),
        "latent": read_latent(config) | rope,
        "mixture": read_mixture(config),
        "dense_layers": list(range(layers)[: config["first_k_dense_replace"]]),
    }


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    return _fields(usual | {"first_k_dense_replace": 3} | config, 4096)


def read_glm_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8, "num_experts_per_tok": 4}
    fields = _fields(usual | config | {"first_k_dense_replace": 1}, 202_752)
    if kinds := config.get("mlp_layer_types"):
        fields["dense_layers"] = [layer for layer, kind in enumerate(kinds) if kind != "sparse"]
    return fields


def predictor_layer(config: dict[str, Any]) -> str:
    """That for multi-token prediction, which follows the last."""
    return rf"\.layers\.{len(config['windows'])}\."


EXPERT_NAMES: Names = qwen3_moe.SAFETENSORS_NAMES.in_layers(
    "model.layers.{}.",
    {"mlp.bias": "mlp.gate.e_score_correction_bias"}
    | {f"mlp.shared_expert.{x}_proj": f"mlp.shared_experts.{x}_proj" for x in qwen3_moe.MAPS},
)
SAFETENSORS_NAMES: Names = EXPERT_NAMES.in_layers(
    "model.layers.{}.",
    {f"self_attn.{x}_b_proj": "self_attn.kv_b_proj" for x in "kv"},
    turned=("k_b_proj.weight",),
)
GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.in_layers(
    "blk.{}.",
    {f"self_attn.{x}_proj": f"attn_{x}" for x in ("q_a", "q_b", "k_b", "v_b")}
    | {f"self_attn.{x}_a_layernorm": f"attn_{x}_a_norm" for x in ("q", "kv")}
    | {"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa"},
)

FAMILY: Family = Family(
    "deepseek_v3",
    DeepSeekConfig,
    DeepSeek,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("kimi_k2",),
    spare=predictor_layer,
)
GLM: Family = replace(FAMILY, name="glm4_moe_lite", read_config=read_glm_config, aliases=())
