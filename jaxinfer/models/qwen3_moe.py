"""Qwen3 with a mixture of experts in place of its MLPs."""

from typing import Any

from jaxinfer.models import llama, qwen3
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names


def read_mixture(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "experts": config.get("num_local_experts") or config["num_experts"],
        "chosen": config.get("num_experts_per_tok", 8),
        "size": config["moe_intermediate_size"],
        "normalize": config.get("norm_topk_prob", False),
    }


def dense_layers(config: dict[str, Any]) -> list[int]:
    spacing, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    return [i for i in range(config["num_hidden_layers"]) if i in dense or (i + 1) % spacing]


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    # Unlike Qwen3's, its window is that of every layer.
    own = {"head_dim": head_dim, "max_window_layers": 0, "layer_types": None}
    fields = qwen3.read_config({"num_key_value_heads": 4} | config | own)
    return fields | {"mixture": read_mixture(config), "dense_layers": dense_layers(config)}


MAPS = ("gate", "up", "down")
SAFETENSORS_NAMES: Names = llama.SAFETENSORS_NAMES.extended(
    {"layers.{}.mlp.router": "model.layers.{}.mlp.gate"},
    joined={
        "experts.gate_up_proj": ("experts.gate_proj.weight", "experts.up_proj.weight"),
        "experts.down_proj": ("experts.down_proj.weight",),
    },
    has_experts_apart=True,
)
GGUF_NAMES: Names = llama.GGUF_NAMES.extended(
    {
        "layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
        "layers.{}.mlp.bias": "blk.{}.exp_probs_b.bias",
        "layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
        **{f"layers.{{}}.mlp.experts.{x}_proj": f"blk.{{}}.ffn_{x}_exps" for x in MAPS},
        **{f"layers.{{}}.mlp.shared_expert.{x}_proj": f"blk.{{}}.ffn_{x}_shexp" for x in MAPS},
    },
    joined={"ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight")},
)

FAMILY: Family = Family(
    "qwen3_moe",
    DecoderConfig,
    Decoder,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("qwen3moe",),
)
