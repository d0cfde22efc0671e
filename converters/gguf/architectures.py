"""The keys that each architecture of a GGUF has beyond the common ones, as a config.json's."""

from collections.abc import Callable
from typing import Any

from jaxinfer.converters.gguf.rope import Config, Get, magnified
from jaxinfer.errors import ModelError

# Their KV heads and the widths of their MLPs may be lists.
VARY_BY_LAYER = (
    "lfm2",
    "lfm2moe",
    "granite",
    "granitemoe",
    "granitehybrid",
    "gemma4",
    "nemotron_h",
    "nemotron_h_moe",
)
_SOFTMAX, _SIGMOID = 1, 2  # values of `expert_gating_func`


def _by_layer(config: Config, key: str) -> list[Any]:
    layers, value = min(config["num_hidden_layers"], 2**12), config[key]
    return value[:layers] if isinstance(value, list) else [value] * layers


def _has(config: Config, ending: str) -> bool:
    return any(name.endswith(ending) for name in config["tensor_names"])


def _windows(get: Get, config: Config, every: int) -> Config:
    """As `layer_types`."""
    pattern = get("attention.sliding_window_pattern", int | list[bool], every)
    if isinstance(pattern, int):
        layers = range(len(_by_layer(config, "sliding_window")))
        pattern = [not pattern or (layer + 1) % pattern for layer in layers]
    return {"layer_types": ["sliding_attention" if p else "full_attention" for p in pattern]}


def _experts(get: Get, config: Config) -> Config:
    return {
        "num_experts": get("expert_count", int),
        "num_experts_per_tok": get("expert_used_count", int),
        "moe_intermediate_size": get(
            "expert_feed_forward_length", int, config["intermediate_size"]
        ),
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
    kv_heads = _by_layer(config, "num_key_value_heads")  # 0 for a convolution
    return {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads, default=0),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": get("shortconv.l_cache", int),
        "block_auto_adjust_ff_dim": False,
    }


def _gemma3(get: Get, config: Config) -> Config:
    """No key says how queries are scaled. As in llama.cpp, the 27B is known by its depth."""
    is_27b = config["num_hidden_layers"] == 62
    wide = config["hidden_size"] // max(config["num_attention_heads"], 1)
    near = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", float, 10_000.0)}
    near = magnified(near, get, config["head_dim"])
    return {
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": near},
        "query_pre_attn_scalar": wide if is_27b else config["head_dim"],
        "final_logit_softcapping": get("final_logit_softcapping", float, 0) or None,
    } | _windows(get, config, 6)


def _gemma4(get: Get, config: Config) -> Config:
    """The head's size and the RoPE that other architectures have are those of its global layers."""
    fields, shared = _gemma3(get, config), get("attention.shared_kv_layers", int, 0)
    kinds = fields["layer_types"]
    heads = dict(zip(kinds, _by_layer(config, "num_key_value_heads"), strict=False))
    widths, own = _by_layer(config, "intermediate_size") or [0], range(len(kinds) - shared)
    inputs = get("embedding_length_per_layer_input", int, 0)
    far = {"head_dim": config["head_dim"], "num_key_value_heads": heads.get("full_attention")}
    if get("expert_count", int, 0):
        fields |= _experts(get, config) | {"enable_moe_block": True}
        fields["top_k_experts"] = fields["num_experts_per_tok"]
    return fields | {
        "head_dim": get("attention.key_length_swa", int),
        "num_key_value_heads": heads.get("sliding_attention"),
        "per_layer_config": {n: far for n, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": not all(_has(config, f"blk.{n}.attn_v.weight") for n in own),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": inputs,
        "vocab_size_per_layer_input": config["vocab_size"],
        "use_bidirectional_attention": "vision" if sees_pictures_whole(get) else None,
    }


def sees_pictures_whole(get: Get) -> bool:
    """No key says so. All sizes of Gemma 4 do but those with per-layer inputs and shared KV."""
    keys = "embedding_length_per_layer_input", "attention.shared_kv_layers"
    return not any(get(key, int, 0) for key in keys)


def _llama(get: Get, config: Config) -> Config:
    return _experts(get, config) | {"model_type": "mixtral"} if get("expert_count", int, 0) else {}


def _sigmoid_experts(get: Get, config: Config) -> Config:
    """DeepSeek-V2's files, which do not say so, have a softmax and no bias."""
    has_bias = _has(config, "exp_probs_b.bias")
    if get("expert_gating_func", int, _SIGMOID if has_bias else _SOFTMAX) != _SIGMOID:
        raise ModelError("expert_gating_func asks for no sigmoid, which is not supported here")
    groups, dense = get("expert_group_count", int, 1) or 1, get("leading_dense_block_count", int, 0)
    return _experts(get, config) | {
        "n_routed_experts": get("expert_count", int),
        "n_shared_experts": get("expert_shared_count", int, 0),
        "n_group": groups,
        "topk_group": get("expert_group_used_count", int, groups) or 1,
        "routed_scaling_factor": get("expert_weights_scale", float, 0) or 1.0,
        "norm_topk_prob": get("expert_weights_norm", bool, config["model_type"] == "lfm2moe"),
        "first_k_dense_replace": dense,
        "num_dense_layers": dense,
        "use_expert_bias": has_bias,
        "use_qk_norm": _has(config, "attn_q_norm.weight"),
    }


def _deepseek(get: Get, config: Config) -> Config:
    rope_dim, mscale = (
        get("rope.dimension_count", int),
        get("rope.scaling.yarn_log_multiplier", float, 0),
    )
    rope = config["rope_parameters"] | {"partial_rotary_factor": 1}
    if mscale and rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(["mscale", "mscale_all_dim"], 10 * mscale)
    return {
        "model_type": "deepseek_v3",
        "num_key_value_heads": None,
        "q_lora_rank": get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank", int),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": get("attention.key_length_mla", int) - rope_dim,
        "v_head_dim": get("attention.value_length_mla", int),
        "attention_bias": _has(config, "attn_output.bias"),
        "rope_parameters": rope,
    }


def _gpt_oss(get: Get, config: Config) -> Config:
    """The first files lack the key that says how its YaRN is rounded."""
    truncate = get("rope.scaling.yarn_truncate", bool, False)
    rope = config["rope_parameters"] | {"truncate": truncate}
    return _windows(get, config, 2) | {"rope_parameters": rope}


def _mistral3(get: Get, config: Config) -> Config:
    mscale = get("rope.scaling.yarn_log_multiplier", float, None)
    rope = config["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": mscale}
    rope["llama_4_scaling_beta"] = get("attention.temperature_scale", float, 0.0)
    return {"model_type": "ministral3", "rope_parameters": rope}


def _olmo(get: Get, config: Config) -> Config:
    far = config["rope_parameters"]
    near = {
        "rope_type": "default",
        "rope_theta": get("rope.freq_base_swa", float, far["rope_theta"]),
    }
    ropes = {"full_attention": far, "sliding_attention": near}
    return _windows(get, config, 4 if config["sliding_window"] else 1) | {
        "model_type": "olmo3",
        "rope_parameters": ropes,
    }


def _smollm3(get: Get, config: Config) -> Config:
    return {"no_rope_layers": get("attention.rope_pattern", list[bool], None)}


def _granite(get: Get, config: Config) -> Config:
    """Granite 4's files have other architectures' names if they have no Mamba-2."""
    kv_heads, experts = _by_layer(config, "num_key_value_heads"), get("expert_count", int, 0)
    has_rope = get("rope.scaling.finetuned", bool, True)
    is_plain = has_rope and all(kv_heads) and not experts
    fields = _experts(get, config) if experts else {}
    fields |= {} if all(kv_heads) else _mamba(get, config)
    return fields | {
        "model_type": "granite" if is_plain else "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "num_key_value_heads": max(kv_heads, default=0),
        "num_local_experts": experts,
        "shared_intermediate_size": fields.get(
            "shared_expert_intermediate_size", config["intermediate_size"]
        ),
        "position_embedding_type": "rope" if has_rope else None,
        "embedding_multiplier": get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": get("residual_scale", float, 0) or 1.0,
        "attention_multiplier": get("attention.scale", float, 0)
        or max(config["head_dim"], 1) ** -0.5,
        "logits_scaling": get("logit_scale", float, 0) or 1.0,
    }


def _mamba(get: Get, config: Config) -> Config:
    """By the names of both families."""
    heads, inner = get("ssm.time_step_rank", int), get("ssm.inner_size", int)
    return {
        **dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], heads),
        **dict.fromkeys(["mamba_d_state", "ssm_state_size"], get("ssm.state_size", int)),
        **dict.fromkeys(["mamba_proj_bias", "use_bias"], _has(config, "ssm_in.bias")),
        "mamba_expand": inner / max(config["hidden_size"], 1),
        "mamba_head_dim": inner // max(heads, 1),
        "mamba_n_groups": get("ssm.group_count", int),
        "mamba_d_conv": get("ssm.conv_kernel", int),
        "mamba_conv_bias": _has(config, "ssm_conv1d.bias"),
    }


def _nemotron(get: Get, config: Config) -> Config:
    kv_heads, widths = (
        _by_layer(config, key) for key in ("num_key_value_heads", "intermediate_size")
    )
    fields = _sigmoid_experts(get, config) if _has(config, "ffn_gate_inp.weight") else {}
    feeding, pairs = "E" if fields else "-", zip(kv_heads, widths, strict=False)
    return (
        fields
        | _mamba(get, config)
        | {
            "layers_block_type": [
                "*" if heads else feeding if width else "M" for heads, width in pairs
            ],
            "num_key_value_heads": max(kv_heads, default=0),
            "intermediate_size": max([1, *widths]),
            "moe_shared_expert_intermediate_size": fields.get("shared_expert_intermediate_size"),
            "moe_latent_size": get("moe_latent_size", int, 0) or None,
            "layer_norm_epsilon": config["rms_norm_eps"],
            "rope_parameters": None,
        }
    )


def _t5(get: Get, config: Config) -> Config:
    return {
        "d_model": config["hidden_size"],
        "d_ff": config["intermediate_size"],
        "d_kv": config["head_dim"],
        "num_heads": config["num_attention_heads"],
        "num_layers": config["num_hidden_layers"],
        "num_decoder_layers": get("decoder_block_count", int, None),
        "relative_attention_num_buckets": get("attention.relative_buckets_count", int),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "feed_forward_proj": "gated-gelu" if _has(config, "ffn_gate.weight") else "relu",
    }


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


ARCHITECTURES: dict[str, list[Callable[[Get, Config], Config]]] = {
    "llama": [_llama],
    "mistral3": [_mistral3],
    "smollm3": [_smollm3],
    "olmo2": [_olmo],
    **{f"granite{kind}": [_granite] for kind in ("", "moe", "hybrid")},
    "nemotron_h": [_nemotron],
    "nemotron_h_moe": [_nemotron],
    "gpt-oss": [_experts, _gpt_oss],
    "deepseek2": [_sigmoid_experts, _deepseek],
    "glm4moe": [_sigmoid_experts],
    "minimax-m2": [_sigmoid_experts],
    "lfm2moe": [_lfm2, _sigmoid_experts],
    "gemma4": [_gemma4],
    "t5": [_t5],
    "qwen3next": [_delta_net, _experts],
    "qwen3vlmoe": [_experts],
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
