"""OLMo 3: a norm after each branch, not before it, and three windowed layers to a global one."""

from typing import Any

from flax import nnx
from jax import Array

from jaxinfer.layers.attention import JointNormAttention
from jaxinfer.layers.basic import RMSNorm
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.models import gemma3, llama
from jaxinfer.models.config_json import attention_biases, layer_windows, two_ropes
from jaxinfer.models.decoder import Decoder, TwoRopesConfig
from jaxinfer.models.family import Family


class Layer(nnx.Module):
    def __init__(self, c: TwoRopesConfig, mixer: Any, mlp: Any) -> None:
        self.self_attn, self.mlp = mixer, mlp
        self.post_attention_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        mixed = step.ranks.all_reduce(self.self_attn(x, angles, step))
        x += self.post_attention_layernorm(mixed, step)
        return x + self.post_feedforward_layernorm(step.ranks.all_reduce(self.mlp(x, step)), step)


class OLMo(Decoder):
    config: TwoRopesConfig

    def layer(self, layer: int) -> Layer:
        return Layer(self.config, self.attention(layer, JointNormAttention), self.mlp(layer))

    def rope_of(self, layer: int) -> Rope:
        return self.config.window_rope if self.config.windows[layer] else self.config.rope


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    config, theta = {"rms_norm_eps": 1e-5} | config, config.get("rope_theta", 5e5)
    fields = two_ropes(config, theta, theta, trained_context=2048)
    return fields | {
        "windows": layer_windows(config, config.get("sliding_window", 4096), every=4),
        "qk_norm": True,
        **attention_biases(config),
    }


JOINT_NORMS = {f"self_attn.{x}_joint_norm": f"{x}_norm" for x in "qk"}

FAMILY: Family = Family(
    "olmo3",
    TwoRopesConfig,
    OLMo,
    read_config,
    llama.SAFETENSORS_NAMES.in_layers("model.layers.{}.self_attn.", JOINT_NORMS),
    gemma3.GGUF_NAMES.in_layers("blk.{}.attn_", JOINT_NORMS),
)
