"""The keys and changed tensors that llama.cpp expects of hybrid, expert and windowed models."""

import re

import gguf
import numpy as np

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "lfm2": "lfm2",
    "gemma3_text": "gemma3",
}


def convert(writer, config, tensors):
    """Adds the keys, and gives the tensors, still by their safetensors names."""
    rope, kv_heads = config["rope_parameters"], config["num_key_value_heads"]
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
    if writer.arch == "lfm2":
        writer.add_head_count_kv([kv_heads * (kind != "conv") for kind in config["layer_types"]])
        writer.add_feed_forward_length(len(tensors["model.layers.0.feed_forward.w1.weight"]))
        writer.add_shortconv_l_cache(config["conv_L_cache"])
        return {name: np.squeeze(values) for name, values in tensors.items()}
    writer.add_head_count_kv(kv_heads)
    if "intermediate_size" in config:
        writer.add_feed_forward_length(config["intermediate_size"])
    if writer.arch == "gemma3":
        return _gemma3(writer, config, tensors)
    if "mtp.fc.weight" in tensors:
        writer.add_nextn_predict_layers(1)
        tensors = {_as_next_block(name, config): values for name, values in tensors.items()}
    if "moe" in writer.arch:
        tensors = _experts(writer, config, tensors)
    return _delta_net(writer, config, tensors) if "35" in writer.arch else tensors


def _as_next_block(name, config):
    block = config["num_hidden_layers"]
    names = {"fc": "eh_proj", "norm": "shared_head_norm"}
    names |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    for ours, theirs in names.items():
        name = name.replace(f"mtp.{ours}.", f"blk.{block}.nextn.{theirs}.")
    return name.replace("mtp.layers.0.", f"model.layers.{block}.")


def _gemma3(writer, config, tensors):
    ropes = config["rope_parameters"]
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(config["layer_types"].index("full_attention") + 1)
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    writer.add_rope_freq_base_swa(ropes["sliding_attention"]["rope_theta"])
    writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
    writer.add_rope_scaling_factor(ropes["full_attention"]["factor"])
    return {name: values + name.endswith("norm.weight") for name, values in tensors.items()}


def _experts(writer, config, tensors):
    writer.add_expert_count(count := config.get("num_local_experts") or config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if shared := config.get("shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(shared)
    stacks = {
        name.replace("experts.0.", "experts."): np.stack(
            [tensors[name.replace("experts.0.", f"experts.{i}.")] for i in range(count)]
        )
        for name in tensors
        if "experts.0." in name
    }
    return stacks | {n: np.squeeze(t) for n, t in tensors.items() if ".experts." not in n}


def _delta_net(writer, config, tensors):
    rope = config["rope_parameters"]
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(keys)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])

    def in_turn(rows):
        """The first value head of every key head, then the second, and so on."""
        return rows.reshape(keys, heads // keys, -1).swapaxes(0, 1).reshape(rows.shape)

    def changed(name, values):
        if not (found := re.search(r"linear_attn\.(\w+)", name)):
            return values + name.endswith("norm.weight")
        if found[1] in ("in_proj_qkv", "conv1d"):
            qk, v = np.split(np.squeeze(values), [2 * keys * config["linear_key_head_dim"]])
            return np.concatenate([qk, in_turn(v)])
        if found[1] == "out_proj":
            return in_turn(values.T).T.copy()
        values = -np.exp(values) if found[1] == "A_log" else values
        return values if found[1] == "norm" else in_turn(values)

    return {n.replace("dt_bias", "dt_proj.bias"): changed(n, t) for n, t in tensors.items()}
