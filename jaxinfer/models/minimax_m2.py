"""MiniMax-M2: experts scored by sigmoids, and norms of q and k that span all heads."""

from typing import Any

from flax import nnx

from jaxinfer.layers.attention import JointNormAttention
from jaxinfer.models import mixtral, olmo3, qwen3_moe
from jaxinfer.models.config_json import decoder_fields, require
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family


class MiniMax(Decoder):
    def mixer(self, layer: int) -> nnx.Module:
        return self.attention(layer, JointNormAttention)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    require(config, scoring_func="sigmoid", qk_norm_type="per_layer", shared_intermediate_size=0)
    config = {"rope_theta": 5e6, "head_dim": 128, "num_key_value_heads": 8} | config
    if config.get("rotary_dim"):
        config.setdefault("partial_rotary_factor", config["rotary_dim"] / config["head_dim"])
    return decoder_fields(config, trained_context=196_608, partial_rotary=True) | {
        "qk_norm": True,
        "mixture": mixtral.read_mixture(config, 8) | {"sigmoid": {}},
    }


FAMILY: Family = Family(
    "minimax_m2",
    DecoderConfig,
    MiniMax,
    read_config,
    mixtral.SAFETENSORS_NAMES.in_layers("model.layers.{}.self_attn.", olmo3.JOINT_NORMS),
    qwen3_moe.GGUF_NAMES.in_layers("blk.{}.attn_", olmo3.JOINT_NORMS),
    aliases=("minimax-m2",),
)
