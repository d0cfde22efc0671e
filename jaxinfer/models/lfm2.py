"""LFM2 and LFM2.5: most layers mix tokens by a short convolution, and a few by attention."""

from dataclasses import replace
from typing import Any

from flax import nnx

from jaxinfer.layers.recurrent import ShortConvolution
from jaxinfer.models import llama, mixtral, qwen3_moe
from jaxinfer.models.config_json import attending_layers, decoder_fields
from jaxinfer.models.decoder import Decoder, HybridConfig, Taps
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names


class LFM2Config(HybridConfig, frozen=True, kw_only=True):
    conv_taps: Taps
    conv_bias: bool


class LFM2(Decoder):
    config: LFM2Config

    def mixer(self, layer: int) -> nnx.Module:
        c = self.config
        if c.attends[layer]:
            return super().mixer(layer)
        return ShortConvolution(layer, c.hidden, c.conv_taps, bias=c.conv_bias)


def _inner_size(config: dict[str, Any]) -> int:
    size = config.get("block_ff_dim") or config["intermediate_size"]
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    if (factor := config.get("block_ffn_dim_multiplier", 1.0)) is None:
        return int(2 * size / 3)
    size = int(factor * int(2 * size / 3))
    return size + -size % config.get("block_multiple_of", 256)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    config = {"rope_theta": 1e6, "num_key_value_heads": 8} | config
    config["intermediate_size"] = _inner_size(config)
    attending = config.get("full_attn_idxs") or range(config["num_hidden_layers"])
    return decoder_fields(config, trained_context=128_000) | {
        "attends": attending_layers(config, "conv", attending),
        "rms_norm_eps": config.get("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
        "qk_norm": True,
        "conv_taps": config.get("conv_L_cache", 3),
        "conv_bias": config.get("conv_bias", False),
    }


def read_expert_config(config: dict[str, Any]) -> dict[str, Any]:
    routing = {"has_bias": config.get("use_expert_bias", True), "floor": 1e-6}
    routing["gain"] = config.get("routed_scaling_factor", 1.0)
    mixture = qwen3_moe.read_mixture({"num_experts_per_tok": 4, "norm_topk_prob": True} | config)
    fields = read_config(config | {"block_ff_dim": None, "block_auto_adjust_ff_dim": False})
    return fields | {
        "mixture": mixture | {"sigmoid": routing},
        "dense_layers": list(range(len(fields["windows"]))[: config.get("num_dense_layers", 2)]),
    }


_CONVOLUTION = ("in_proj", "conv", "out_proj")
_RENAMED = {
    "input_layernorm": "operator_norm",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "self_attn.o_proj": "self_attn.out_proj",
    **{f"self_attn.{name}": f"conv.{name}" for name in _CONVOLUTION},
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
SAFETENSORS_NAMES: Names = llama.SAFETENSORS_NAMES.extended(
    {f"layers.{{}}.{ours}": f"model.layers.{{}}.{theirs}" for ours, theirs in _RENAMED.items()}
    | {"norm": "model.embedding_norm"}
)
GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.extended(
    {f"layers.{{}}.self_attn.{name}": f"blk.{{}}.shortconv.{name}" for name in _CONVOLUTION}
    | {"norm": "token_embd_norm"}
)

FAMILY: Family = Family(
    "lfm2",
    LFM2Config,
    LFM2,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    mlx_names=SAFETENSORS_NAMES,
)
EXPERT_FAMILY: Family = replace(
    FAMILY,
    name="lfm2_moe",
    read_config=read_expert_config,
    safetensors_names=mixtral.with_experts(SAFETENSORS_NAMES, "feed_forward", "expert_bias"),
    aliases=("lfm2moe",),
    mlx_names=None,
)
