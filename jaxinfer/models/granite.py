"""Granite 3 and 4: Llama with four multipliers. Granite 4 has Mamba-2 in most layers."""

from dataclasses import replace
from typing import Any

from flax import nnx
from jax import Array

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.mamba import Mamba2, MambaConfig
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.models import llama, mamba_files, mixtral, qwen3_moe
from jaxinfer.models.config_json import attending_layers
from jaxinfer.models.decoder import Decoder, DecoderLayer, HybridConfig, Positive
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names


class GraniteConfig(HybridConfig, frozen=True, kw_only=True):
    embedding_multiplier: Positive
    residual_multiplier: Positive
    attention_multiplier: Positive
    logits_scaling: Positive
    has_rope: bool = True
    mamba: MambaConfig | None = None


class Layer(DecoderLayer):
    gain: float

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        mixed = self.self_attn(self.input_layernorm.of(x), angles, step)
        x += self.gain * step.ranks.all_reduce(mixed)
        fed = self.mlp(self.post_attention_layernorm.of(x), step)
        return x + self.gain * step.ranks.all_reduce(fed)


class Granite(Decoder):
    config: GraniteConfig

    def layer(self, layer: int) -> Layer:
        made = Layer(self.config, self.mixer(layer), self.mlp(layer))
        made.gain = self.config.residual_multiplier
        return made

    def mixer(self, layer: int) -> nnx.Module:
        c = self.config
        if c.mamba and not c.attends[layer]:
            return Mamba2(layer, c.hidden, c.mamba, c.rms_norm_eps)
        return self.attention(layer, Attention, c.attention_multiplier)

    def rope_of(self, layer: int) -> Rope | None:
        return self.config.rope if self.config.has_rope else None

    def embed(self, ids: Array, step: ForwardContext) -> Array:
        return super().embed(ids, step) * self.config.embedding_multiplier

    def logits(self, hidden: Array, step: ForwardContext) -> Array:
        return super().logits(hidden, step) / self.config.logits_scaling


_GAINS = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    fields = llama.read_config(config) | {key: config.get(key, 1.0) for key in _GAINS}
    return fields | {"attends": [True] * len(fields["windows"])}


def read_hybrid_config(config: dict[str, Any]) -> dict[str, Any]:
    kinds = [mamba_files.KINDS.get(kind, kind) for kind in config["layer_types"]]
    shared = config.get("shared_intermediate_size", 1024)
    fields: dict[str, Any] = read_config(config | {"mlp_bias": False}) | {
        "attends": attending_layers(config | {"layer_types": kinds}, "linear_attention", ()),
        "has_rope": config.get("position_embedding_type") == "rope",
    }
    if not all(fields["attends"]):
        fields["mamba"] = _read_mamba(config)
    if not (experts := config.get("num_local_experts", 8)):
        return fields | {"intermediate_size": shared}
    mixture = mixtral.read_mixture(config | {"num_local_experts": experts}, 2)
    return fields | {"mixture": mixture | {"shared_size": shared, "gates_shared": False}}


def _read_mamba(config: dict[str, Any]) -> dict[str, Any]:
    mamba_files.require_free_steps(config)
    heads, inner = config["mamba_n_heads"], config.get("mamba_expand", 2) * config["hidden_size"]
    if (head_dim := config.get("mamba_d_head", "auto")) not in ("auto", inner / heads):
        raise ValueError(f"mamba_d_head is {head_dim}, which mamba_expand does not imply")
    return {
        "heads": heads,
        "groups": config.get("mamba_n_groups", 1),
        "head_dim": int(inner / heads),
        "state_size": config.get("mamba_d_state", 256),
        "taps": config.get("mamba_d_conv", 4),
        "conv_bias": config.get("mamba_conv_bias", True),
        "bias": config.get("mamba_proj_bias", False),
    }


_SIDES = {"gate": "input_linear", "up": "input_linear", "down": "output_linear"}
_MLPS = {"": "shared_mlp", ".shared_expert": "shared_mlp", ".experts": "block_sparse_moe"}
_HYBRID_NAMES: Names = llama.SAFETENSORS_NAMES.in_layers(
    "model.layers.{}.",
    {
        f"mlp{at}.{x}_proj": f"{its}.{side}"
        for at, its in _MLPS.items()
        for x, side in _SIDES.items()
    }
    | {"mlp.router": "block_sparse_moe.router.layer"}
    | mamba_files.safetensors_names("self_attn", "mamba"),
    values=mamba_files.VALUES,
    renamed={
        r"experts\.gate_up_proj$": "input_linear.weight",
        r"experts\.down_proj$": "output_linear.weight",
        r"router\.weight$": "router.layer.weight",
    },
)

FAMILY: Family = Family(
    "granite",
    GraniteConfig,
    Granite,
    read_config,
    llama.SAFETENSORS_NAMES,
    qwen3_moe.GGUF_NAMES.in_layers("blk.{}.", mamba_files.gguf_names("self_attn")),
    gguf_pairs_neighbours=True,
)
HYBRID: Family = replace(
    FAMILY, name="granitemoehybrid", read_config=read_hybrid_config, safetensors_names=_HYBRID_NAMES
)
