"""Tiny random models against transformers, at every position."""

import numpy as np
import pytest
import torch

import jaxinfer
from tests.support.oracle import load_oracle, oracle_greedy, oracle_logits, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, OTHERS, edit_json, save_tiny, with_vision_tower

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 3}
LONGROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "short_factor": [1 + i / 8 for i in range(8)],
    "long_factor": [1.0 + i for i in range(8)],
    "original_max_position_embeddings": 64,
}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 5000.0} | parameters}


VARIANTS = {
    "deepseek_v3, plain queries": {
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
    }
    | {"rms_norm_eps": 0.01, "n_shared_experts": 2, "norm_topk_prob": False},
    "glm4_moe_lite, all sparse": {"mlp_layer_types": ["sparse"] * 2, "rms_norm_eps": 0.01},
    "granitemoehybrid, dense": {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_groups": 2,
    }
    | {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False},
    "nemotron_h, latent experts": {"moe_latent_size": 32, "hybrid_override_pattern": "M-*E"},
    "gpt_oss, a low limit": {"swiglu_limit": 1.0, "attention_bias": False},
    "lfm2_moe, unbiased": {"use_expert_bias": False, "routed_scaling_factor": 2.0},
    "qwen3_next, some dense": {"mlp_only_layers": [1], "norm_topk_prob": False},
    "smollm3, windows": {
        "use_sliding_window": True,
        "sliding_window": 40,
        "no_rope_layer_interval": 2,
    },
}
CASES = {
    "llama": ("llama", {}),
    "llama tied, bf16, sharded": (
        "llama",
        {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard_size": "40KB"},
    ),
    "llama biases, f16": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.half}),
    "llama3 rope": ("llama", rope(**LLAMA3)),
    "linear rope": ("llama", rope(rope_type="linear", factor=3.0)),
    "dynamic rope": ("llama", rope(rope_type="dynamic", factor=3.0)),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", rope(**YARN)),
    "qwen2 windows": ("qwen2", WINDOWS | {"num_hidden_layers": 5}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3 tuned yarn": (
        "qwen3",
        {"head_dim": 32} | rope(**YARN, beta_fast=8, mscale=1, mscale_all_dim=0.5, truncate=False),
    ),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "phi3": ("phi3", {"sliding_window": 40} | rope(partial_rotary_factor=0.75)),
    "phi3 longrope": ("phi3", {"original_max_position_embeddings": 64} | rope(**LONGROPE)),
    "gpt2": ("gpt2", {}),
    **HYBRIDS,
    **FLAGSHIPS,
    **OTHERS,
    **{
        name: (OTHERS[name.split(",")[0]][0], OTHERS[name.split(",")[0]][1] | its)
        for name, its in VARIANTS.items()
    },
    "gemma4 experts": (
        "gemma4_text",
        FLAGSHIPS["gemma4"][1]
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 8}
        | {"tie_word_embeddings": True, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "qwen3_moe, some dense": (
        "qwen3_moe",
        HYBRIDS["qwen3_moe"][1] | {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "qwen3_5, heads wider than a page": (
        "qwen3_5_text",
        HYBRIDS["qwen3_5"][1] | {"linear_key_head_dim": 128, "linear_value_head_dim": 100},
    ),
    "lfm2 biases": ("lfm2", HYBRIDS["lfm2"][1] | {"conv_bias": True, "conv_L_cache": 5}),
}


def assert_matches(model, oracle, **engine):
    ids, engine = random_ids(200), {"prefill_chunk": 128} | engine
    with jaxinfer.load(model, engine={"precision": "exact"} | engine) as llm:
        np.testing.assert_allclose(llm.logits(ids), oracle_logits(oracle, ids), rtol=0, atol=1e-3)
        return llm.generate(ids[:120], max_tokens=16, temperature=0, ignore_eos=True).token_ids


@pytest.mark.exhaustive(when=lambda case: case in (*VARIANTS, "qwen4_moe", "glm4_moe_lite"))
@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_tokens(tmp_path, case):
    oracle = load_oracle(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    expected = oracle_greedy(oracle, random_ids(120), 16, eos_token_id=None)
    assert assert_matches(tmp_path, oracle) == expected


@pytest.mark.exhaustive(
    when=lambda case: case in ("qwen2 windows", "gpt2", "qwen3_5_moe", "qwen4_exp", *OTHERS)
)
@pytest.mark.parametrize(
    "case",
    [
        "llama tied, bf16, sharded",
        "qwen2 windows",
        "gpt2",
        "qwen3_5_moe",
        "lfm2 biases",
        "gemma3",
        *FLAGSHIPS,
        "gpt_oss",
        "deepseek_v3",
        "nemotron_h",
    ],
)
def test_the_reference_path(tmp_path, hasty, case):
    oracle = load_oracle(save_tiny(tmp_path, CASES[case][0], **CASES[case][1]))
    expected = oracle_greedy(oracle, random_ids(120), 16, eos_token_id=None)
    assert assert_matches(tmp_path, oracle, kernels="reference") == expected


@pytest.mark.parametrize(
    "layout",
    [
        {"rope_theta": 5000, "rope_scaling": YARN},
        {"rope_theta": 5000, "rope_scaling": {"type": "yarn", **dict(list(YARN.items())[1:])}},
        {"text_config": rope(**YARN)},
        {"text_config": rope(**YARN), "rope_scaling": {"type": "linear", "factor": 2.0}},
        rope(**YARN | {"original_max_position_embeddings": 32})
        | {"original_max_position_embeddings": 128},
    ],
    ids=["old", "older", "nested", "nested over flat", "original context at the top"],
)
def test_every_config_layout_means_the_same(tmp_path, layout):
    oracle = load_oracle(save_tiny(tmp_path, "qwen2", **rope(**YARN)))
    switched_off = {"sliding_window": 8, "max_window_layers": 0, "use_sliding_window": False}
    edit_json(tmp_path / "config.json", "rope_parameters", "layer_types", **layout, **switched_off)
    assert_matches(tmp_path, oracle)


def test_a_stored_head_that_differs_from_tied_embeddings_is_used(tiny_copy):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert_matches(tiny_copy, load_oracle(tiny_copy))


@pytest.mark.parametrize("case", ["qwen3_5_moe", "gemma3"])
def test_the_text_model_of_a_folder_with_a_vision_tower(tmp_path, case):
    """As they are published: nested config, longer names, and all experts in one tensor."""
    family, config = HYBRIDS[case]
    oracle = load_oracle(save_tiny(tmp_path / "text", family, **config))
    assert_matches(with_vision_tower(tmp_path / "text", tmp_path / "whole"), oracle)
