"""Qwen3.5 to 3.8: three Gated DeltaNet layers to each of gated attention, with experts or not."""

from dataclasses import replace
from typing import Annotated, Any

from flax import nnx
from msgspec import Meta

from jaxinfer.layers.attention import GatedAttention
from jaxinfer.layers.predictor import ConcatPredictor, Predictor
from jaxinfer.layers.recurrent import GatedDeltaNet
from jaxinfer.models import qwen3_moe
from jaxinfer.models.config_json import attending_layers, attention_biases, decoder_fields
from jaxinfer.models.decoder import Decoder, HybridConfig, Size, Taps
from jaxinfer.models.family import Family
from jaxinfer.models.names import MINUS_EXP, PLUS_ONE, Names
from jaxinfer.ops import DeltaHeads

StateDim = Annotated[int, Meta(ge=1, le=256)]


class Qwen35Config(HybridConfig, frozen=True, kw_only=True):
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: StateDim
    linear_value_head_dim: StateDim
    linear_conv_kernel_dim: Taps

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is no multiple of linear_num_key_heads")

    @property
    def linear_heads(self) -> DeltaHeads:
        counts = self.linear_num_key_heads, self.linear_num_value_heads
        return DeltaHeads(*counts, self.linear_key_head_dim, self.linear_value_head_dim)


class Qwen35(Decoder):
    config: Qwen35Config

    def mixer(self, layer: int) -> nnx.Module:
        c = self.config
        if c.attends[layer]:
            return self.attention(layer, GatedAttention)
        sizes = c.hidden, c.linear_heads, c.linear_conv_kernel_dim, c.rms_norm_eps
        return GatedDeltaNet(layer, *sizes, "silu")

    def predictor(self) -> Predictor:
        c = self.config
        return ConcatPredictor(c.hidden, c.rms_norm_eps, self.layer(c.attends.index(True)))


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    if not config.get("attn_output_gate", True):
        raise ValueError("attention without attn_output_gate is not supported")
    config = {"head_dim": 256, "partial_rotary_factor": 0.25} | config
    interval, layers = config.get("full_attention_interval", 4), config["num_hidden_layers"]
    linear = {"num_key_heads": 16, "num_value_heads": 32, "conv_kernel_dim": 4}
    linear |= {"key_head_dim": 128, "value_head_dim": 128}
    return decoder_fields(config, trained_context=32768, partial_rotary=True) | {
        "attends": attending_layers(
            config, "linear_attention", range(interval - 1, layers, interval)
        ),
        "qk_norm": True,
        **attention_biases(config),
        **{f"linear_{name}": config.get(f"linear_{name}", size) for name, size in linear.items()},
    }


def read_expert_config(config: dict[str, Any]) -> dict[str, Any]:
    shared = config["shared_expert_intermediate_size"]
    mixture = qwen3_moe.read_mixture(config) | {"normalize": True, "shared_size": shared}
    dense = read_config(config | {"intermediate_size": mixture["size"]})
    return dense | {"mixture": mixture}


_LINEAR = {
    "in_proj_qkv": ("in_proj_qkv", "attn_qkv"),
    "in_proj_z": ("in_proj_z", "attn_gate"),
    "in_proj_a": ("in_proj_a", "ssm_alpha"),
    "in_proj_b": ("in_proj_b", "ssm_beta"),
    "conv1d": ("conv1d", "ssm_conv1d"),
    "decay.weight": ("A_log", "ssm_a"),
    "decay.bias": ("dt_bias", "ssm_dt.bias"),
    "norm": ("norm", "ssm_norm"),
    "out_proj": ("out_proj", "ssm_out"),
}
SAFETENSORS_NAMES: Names = qwen3_moe.SAFETENSORS_NAMES.extended(
    {
        f"layers.{{}}.self_attn.{n}": f"model.layers.{{}}.linear_attn.{s}"
        for n, (s, _) in _LINEAR.items()
    },
    values={r"(?<!linear_attn\.)norm\.weight$": PLUS_ONE, "A_log$": MINUS_EXP},
)
# MLX has added the 1 to each norm.
_MLX_NAMES = SAFETENSORS_NAMES.extended(
    {
        f"layers.{{}}.mlp.experts.{x}_proj": f"model.layers.{{}}.mlp.switch_mlp.{x}_proj"
        for x in ("gate", "up", "down")
    },
    values={"A_log$": SAFETENSORS_NAMES.values["A_log$"]},
    unused=r"^vision_tower\.",
)
GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.extended(
    {f"layers.{{}}.self_attn.{n}": f"blk.{{}}.{gguf}" for n, (_, gguf) in _LINEAR.items()}
    | {"layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"},
    joined={
        "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
        "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    },
)

_PREDICTOR = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}

FAMILY: Family = Family(
    "qwen3_5",
    Qwen35Config,
    Qwen35,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("qwen3_5_text", "qwen35"),
    safetensors_predictor_names=Names(
        {"layers.{}.mlp.router": "mtp.layers.{}.mlp.gate"},
        prefix="mtp.",
        values={"norm": PLUS_ONE},
        joined=SAFETENSORS_NAMES.joined,
    ),
    gguf_predictor_names=GGUF_NAMES.extended(
        {ours: f"blk.0.nextn.{theirs}" for ours, theirs in _PREDICTOR.items()}
    ),
    proposal_rows=131_072,
    tower="qwen3",
    mlx_names=_MLX_NAMES,
)
EXPERT_FAMILY: Family = replace(
    FAMILY,
    name="qwen3_5_moe",
    read_config=read_expert_config,
    aliases=("qwen3_5_moe_text", "qwen35moe"),
)
