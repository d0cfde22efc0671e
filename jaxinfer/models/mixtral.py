"""Mixtral: Mistral with a mixture of experts. Its GGUFs call themselves llama."""

from typing import Any

from jaxinfer.models import llama, mistral, qwen3_moe
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names


def read_mixture(config: dict[str, Any], chosen: int) -> dict[str, Any]:
    fixed = {"moe_intermediate_size": config["intermediate_size"], "norm_topk_prob": True}
    return qwen3_moe.read_mixture({"num_experts_per_tok": chosen} | config | fixed)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
    return mistral.read_config(usual | config) | {"mixture": read_mixture(config, 2)}


def with_experts(names: Names, block: str, bias: str = "e_score_correction_bias") -> Names:
    """Whose matrices are numbered, in a module of that name."""
    numbered = {"gate": "w1", "up": "w3", "down": "w2"}
    return names.in_layers(
        f"model.layers.{{}}.{block}.",
        {f"mlp.experts.{ours}_proj": f"experts.{theirs}" for ours, theirs in numbered.items()}
        | {"mlp.router": "gate", "mlp.bias": bias},
        joined={
            "experts.gate_up_proj": ("experts.w1.weight", "experts.w3.weight"),
            "experts.down_proj": ("experts.w2.weight",),
        },
        renamed={r"\.mlp\.": f".{block}."},
        has_experts_apart=True,
    )


SAFETENSORS_NAMES: Names = with_experts(llama.SAFETENSORS_NAMES, "block_sparse_moe")

FAMILY: Family = Family(
    "mixtral",
    DecoderConfig,
    Decoder,
    read_config,
    SAFETENSORS_NAMES,
    qwen3_moe.GGUF_NAMES,
    gguf_pairs_neighbours=True,
)
