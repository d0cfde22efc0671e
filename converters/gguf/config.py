"""A GGUF's metadata, as a config.json would give it."""

import math
from collections.abc import Callable
from typing import Any

from jaxinfer.converters.gguf.blocks import read_tensor
from jaxinfer.converters.gguf.header import Header
from jaxinfer.errors import ModelError

# Tensors that hold a field of `rope_parameters`.
ROPE_TABLES = {
    "rope_freqs.weight": "factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}

_MAX_HEAD = 2**16

Get = Callable[..., Any]  # a key of the architecture, its type, and perhaps a default
Config = dict[str, Any]


def read_config(header: Header, architecture: str) -> Config:
    def get(key: str, kind: Any, *default: Any) -> Any:
        return header.get(f"{architecture}.{key}", kind, *default)

    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.path} lacks the tensor token_embd.weight")
    hidden, heads = get("embedding_length", int), get("attention.head_count", int)
    head_dim = get("attention.key_length", int, hidden // max(heads, 1))
    inner = get("feed_forward_length", int, None) or get("expert_feed_forward_length", int, 0)
    epsilon = get("attention.layer_norm_epsilon", float, None)
    kv_heads = get("attention.head_count_kv", list[int] if architecture == "lfm2" else int, heads)
    kinds = header.tensors.get("token_types.weight")
    config = {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "n_inner": inner,
        "num_hidden_layers": get("block_count", int) - get("nextn_predict_layers", int, 0),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", int),
        "rms_norm_eps": epsilon or get("attention.layer_norm_rms_epsilon", float),
        "layer_norm_epsilon": epsilon,
        "sliding_window": get("attention.sliding_window", int, None),
        "rope_parameters": _rope(header, get, head_dim),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(name.endswith(".attn_q.bias") for name in header.tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "type_vocab_size": math.prod(kinds.shape) // hidden if kinds and hidden else 0,
    }
    for more in _ARCHITECTURES.get(architecture, ()):
        config |= more(get, config)
    return config


def _rope(header: Header, get: Get, head_dim: int) -> Config:
    rope = {
        "rope_type": get("rope.scaling.type", str, "linear"),
        "rope_theta": get("rope.freq_base", float, 10_000.0),
        "factor": get("rope.scaling.factor", float, get("rope.scale_linear", float, 0)) or 1.0,
        "original_max_position_embeddings": get("rope.scaling.original_context_length", int, None),
        "beta_fast": get("rope.scaling.yarn_beta_fast", float, None),
        "beta_slow": get("rope.scaling.yarn_beta_slow", float, None),
        "attention_factor": get("rope.scaling.yarn_attn_factor", float, None),
        "partial_rotary_factor": get("rope.dimension_count", int, head_dim) / max(head_dim, 1),
    }
    if rope["rope_type"] == "none" or rope["factor"] == 1:
        rope["rope_type"] = "default"
    tables = {
        field: read_tensor(header.tensors[name]).decode().tolist()
        for name, field in ROPE_TABLES.items()
        if name in header.tensors
    }
    if tables:
        if rope["rope_type"] not in ("default", "longrope"):
            raise ModelError(f"{header.path} scales RoPE in two ways, which is not supported")
        rope |= tables | {"rope_type": "tabulated" if "factors" in tables else "longrope"}
        rope["attention_factor"] = 1.0
    return _magnified(rope, get, head_dim)


def _magnified(rope: Config, get: Get, head_dim: int) -> Config:
    """`attn_factor` multiplies the magnitude of any RoPE. A plain one has none, but a table has."""
    if (gain := get("rope.scaling.attn_factor", float, 1.0)) == 1:
        return rope
    factor = rope.get("factor", 1.0)
    if rope["rope_type"] in ("default", "linear"):
        pairs = min(get("rope.dimension_count", int, head_dim), _MAX_HEAD) // 2
        factors = [factor if rope["rope_type"] == "linear" else 1.0] * pairs
        return rope | {"rope_type": "tabulated", "factors": factors, "attention_factor": gain}
    magnitude = rope["attention_factor"] or 1 + 0.1 * math.log(max(factor, 1))
    return rope | {"attention_factor": gain * magnitude}


def _experts(get: Get, config: Config) -> Config:
    return {
        "num_experts": get("expert_count", int),
        "num_experts_per_tok": get("expert_used_count", int),
        "moe_intermediate_size": get("expert_feed_forward_length", int),
        "shared_expert_intermediate_size": get("expert_shared_feed_forward_length", int, 0),
        "norm_topk_prob": True,
    }


def _delta_net(get: Get, config: Config) -> Config:
    recurs = get("attention.recurrent_layers", list[bool], [])[: config["num_hidden_layers"]]
    return {
        "layer_types": ["linear_attention" if r else "full_attention" for r in recurs],
        "full_attention_interval": get("full_attention_interval", int, 4),
        "linear_num_key_heads": get("ssm.group_count", int),
        "linear_num_value_heads": (heads := get("ssm.time_step_rank", int)),
        "linear_key_head_dim": get("ssm.state_size", int),
        "linear_value_head_dim": get("ssm.inner_size", int) // max(heads, 1),
        "linear_conv_kernel_dim": get("ssm.conv_kernel", int),
    }


def _lfm2(get: Get, config: Config) -> Config:
    kv_heads = get("attention.head_count_kv", list[int])  # 0 for a convolution
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads, default=0),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": get("shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
    }


def _gemma3(get: Get, config: Config) -> Config:
    """No key says how queries are scaled. As in llama.cpp, the 27B is known by its depth."""
    is_27b, pattern = (
        config["num_hidden_layers"] == 62,
        get("attention.sliding_window_pattern", int | list[bool], 6),
    )
    wide = config["hidden_size"] // max(config["num_attention_heads"], 1)
    near = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", float, 10_000.0)}
    near = _magnified(near, get, config["head_dim"])
    return {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": near},
        "query_pre_attn_scalar": wide if is_27b else config["head_dim"],
        "final_logit_softcapping": get("final_logit_softcapping", float, 0) or None,
    } | (
        {"sliding_window_pattern": pattern}
        if isinstance(pattern, int)
        else {"layer_types": ["sliding_attention" if p else "full_attention" for p in pattern]}
    )


def _embedding_gemma(get: Get, config: Config) -> Config:
    return {"use_bidirectional_attention": True, "query_pre_attn_scalar": config["head_dim"]}


def _bert(get: Get, config: Config) -> Config:
    return {"layer_norm_eps": config["rms_norm_eps"]}


def _modern_bert(get: Get, config: Config) -> Config:
    window, near = config["sliding_window"], get("rope.freq_base_swa", float, 10_000.0)
    every = get("attention.sliding_window_pattern", int, 3) if window else 1
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": {"rope_theta": near}}
    return {
        "norm_eps": config["rms_norm_eps"],
        "hidden_activation": get("hidden_activation", str, "gelu"),
        "local_attention": window or 2,
        "global_attn_every_n_layers": every,
        "rope_parameters": ropes,
    }


_ARCHITECTURES: dict[str, list[Callable[[Get, Config], Config]]] = {
    "qwen3moe": [_experts],
    "qwen35": [_delta_net],
    "qwen35moe": [_delta_net, _experts],
    "lfm2": [_lfm2],
    "gemma3": [_gemma3],
    "gemma-embedding": [_gemma3, _embedding_gemma],
    "bert": [_bert],
    "nomic-bert": [_bert],
    "modern-bert": [_modern_bert],
}
