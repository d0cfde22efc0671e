"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from typing import Any

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from jaxinfer.layers.attention import SinkAttention
from jaxinfer.models import llama, mixtral, qwen3_moe
from jaxinfer.models.config_json import attention_biases, decoder_fields, layer_windows, require
from jaxinfer.models.decoder import Decoder, DecoderConfig, Positive
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.ops import SWIGLU, Gating
from jaxinfer.ops.backend import QUICK_GELU_GAIN


class GptOssConfig(DecoderConfig, frozen=True, kw_only=True):
    swiglu_limit: Positive


class GptOss(Decoder):
    config: GptOssConfig

    def mixer(self, layer: int) -> nnx.Module:
        return self.attention(layer, SinkAttention)

    def mlp(self, layer: int, gating: Gating = SWIGLU) -> nnx.Module:
        return super().mlp(layer, Gating("quick_gelu", self.config.swiglu_limit, shift=1.0))


_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_USUAL = {"rope_parameters": _ROPE | {"original_max_position_embeddings": 4096}, "rope_theta": 15e4}
_USUAL |= {"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    require(config, swiglu_alpha=QUICK_GELU_GAIN)
    return decoder_fields(_USUAL | config, trained_context=131_072) | {
        "windows": layer_windows(config, config.get("sliding_window", 128), every=2),
        "mixture": mixtral.read_mixture(config, 4) | {"has_biases": True},
        "swiglu_limit": config.get("swiglu_limit", 7.0),
        **attention_biases(config, default=True),
    }


def _alternating(c: Any) -> NDArray[Any]:
    """[experts, 2, size]: an expert's gates and ups take turns."""
    return np.arange(c.mixture.experts * c.mixture.size * 2).reshape(-1, c.mixture.size, 2).mT


_JOINED = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}
SAFETENSORS_NAMES: Names = llama.SAFETENSORS_NAMES.in_layers(
    "model.layers.{}.mlp.experts.",
    {f"mlp.experts.{x}_proj.weight": theirs for x, theirs in _JOINED.items()}
    | {f"mlp.experts.{x}_bias": f"{theirs}_bias" for x, theirs in _JOINED.items()},
    transposed=("gate_up_proj", "down_proj"),
    orders={
        "gate_up_proj": lambda c: _alternating(c).ravel(),
        "gate_up_proj_bias": lambda c: _alternating(c).swapaxes(0, 1).ravel(),
    },
)
GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.in_layers(
    "blk.{}.",
    {f"mlp.experts.{x}_bias": f"ffn_{x}_exps.bias" for x in qwen3_moe.MAPS}
    | {"self_attn.sinks": "attn_sinks.weight", "post_attention_layernorm": "post_attention_norm"},
)

FAMILY: Family = Family(
    "gpt_oss",
    GptOssConfig,
    GptOss,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("gpt-oss",),
)
