"""Hybrids of random sizes, whose configs have only the keys that were drawn."""

import json
import random

import numpy as np
import pytest

import jaxinfer
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.tiny import ABSENT, FLAGSHIPS, HYBRIDS, SIZES, drawn, save_tiny

LINEAR, FULL = "linear_attention", "full_attention"
SLIDING, INDEXED = "sliding_attention", "indexed_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ANY = {
    "rms_norm_eps": [ABSENT, 1e-2],
    "tie_word_embeddings": [ABSENT, True, False],
    "attention_bias": [ABSENT, False, True],
}
QWEN = ANY | {
    ("num_hidden_layers", "layer_types", "full_attention_interval"): [
        (4, ABSENT, ABSENT),
        (3, ABSENT, 3),
        (3, [FULL, LINEAR, FULL], ABSENT),
    ],
    "num_key_value_heads": [1, 2, 4],
    "linear_conv_kernel_dim": [ABSENT, 2, 3],
    ("linear_num_key_heads", "linear_num_value_heads"): [(2, 2), (1, 3), (2, 4)],
    "linear_value_head_dim": [32, 64],
    ("rope_parameters", "rope_scaling", "rope_theta"): [
        (ABSENT, ABSENT, ABSENT),
        (ABSENT, ABSENT, 300.0),
        (ABSENT, YARN, 300.0),
        ({"rope_type": "default", "rope_theta": 900.0}, ABSENT, ABSENT),
        ({"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 1.0}, ABSENT, 500.0),
        (YARN | {"rope_theta": 900.0, "partial_rotary_factor": 0.5}, ABSENT, ABSENT),
    ],
    "partial_rotary_factor": [ABSENT, ABSENT, 0.5],
}
EXPERTS = {
    ("num_experts", "num_experts_per_tok"): [(4, 1), (8, 3), (12, ABSENT)],
    "norm_topk_prob": [ABSENT, True, False],
    "shared_expert_intermediate_size": [32, 64],
}
FLASH_NEXT = {
    ("num_hidden_layers", "layer_types", "full_attention_interval"): [
        (4, ABSENT, ABSENT),
        (3, ABSENT, 3),
        (3, [FULL, LINEAR, INDEXED], ABSENT),
    ],
    "hc_count": [ABSENT, 2],
    "output_gate_type": [ABSENT, None, "sigmoid", "silu"],
    "ple_layer_ids": [ABSENT, [2], [2, 2]],
    "ple_embed_dim": [ABSENT, 128],
    "ple_conv_kernel_size": [ABSENT, 2],
    "ngram_size": [ABSENT, 2],
    "seed": [ABSENT, 7],
    "make_ngram_vocab_size_divisible_by": [ABSENT, 16],
    "eos_token_id": [257, [40, 257]],
    ("indexer_budget", "indexer_compress_ratio"): [(32, 4), (16, 2), (48, 8)],
}
GLM = ANY | {
    ("num_hidden_layers", "layer_types", "mlp_layer_types"): [
        (4, ABSENT, ABSENT),
        (3, [FULL, LINEAR, INDEXED], ["sparse", "dense", "sparse"]),
    ],
    "n_shared_experts": [ABSENT, 2],
    "routed_scaling_factor": [ABSENT, 1.0],
    "norm_topk_prob": [ABSENT, False],
    "num_experts_per_tok": [ABSENT, 1, 3],
    "swiglu_limit": [ABSENT, 0.8],
    "linear_lower_bound": [ABSENT, None, -1.0],
    "linear_conv_kernel_dim": [ABSENT, 2],
    "linear_attn_config": [
        ABSENT,
        {"num_heads": 2, "short_conv_kernel_size": 3},
        {"gate_lower_bound": None, "safe_gate": False},
        {"gate_lower_bound": None},
    ],
    "hc_mult": [ABSENT, 2],
    "hc_eps": [ABSENT, 1e-2],
    "hc_sinkhorn_iters": [ABSENT, 1, 3],
    "index_kpool": [ABSENT, 2, 4],
    "index_topk": [ABSENT, 32, 48],
}
GEMMA_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 9000.0},
}
GEMMA = ANY | {
    ("num_hidden_layers", "layer_types", "num_kv_shared_layers"): [
        (3, ABSENT, ABSENT),
        (3, [FULL, SLIDING, SLIDING], 0),
        (4, [SLIDING, FULL, SLIDING, FULL], 2),
        (3, [FULL, SLIDING, FULL], 1),
    ],
    "sliding_window": [ABSENT, 16, 50],
    "final_logit_softcapping": [ABSENT, None, 3.0],
    "hidden_size_per_layer_input": [0, 32],
    "use_double_wide_mlp": [ABSENT, True],
    "global_head_dim": [32, 64],
    "attention_k_eq_v": [ABSENT, True],
    "num_global_key_value_heads": [ABSENT, 1],
    "use_bidirectional_attention": [ABSENT, "vision"],
    ("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"): [
        (ABSENT,) * 4,
        (False, 4, 2, 32),
        (True, 4, 2, 32),
    ],
    "rope_parameters": [
        ABSENT,
        GEMMA_ROPES,
        GEMMA_ROPES | {FULL: GEMMA_ROPES[FULL] | {"factor": 2.0}},
        GEMMA_ROPES | {FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 9000.0}},
    ],
}
CHOICES = {
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN | EXPERTS,
    "qwen4_exp": QWEN | EXPERTS | FLASH_NEXT,
    "glm5_next": GLM,
    "gemma4": GEMMA,
}
SEEDS = [2]  # more of them search further


def save_random(folder, family, seed):
    model_type, usual = (HYBRIDS | FLAGSHIPS)[family]
    varied = {key for keys in CHOICES[family] for key in np.ravel(keys)}
    fields = {key: value for key, value in (SIZES | usual).items() if key not in varied}
    fields |= drawn(random.Random(f"{family} {seed}"), CHOICES[family])
    path = save_tiny(folder, model_type, **fields) / "config.json"
    saved, own = json.loads(path.read_text()), fields | {"model_type": model_type}
    path.write_text(json.dumps(saved | {"text_config": own} if "text_config" in saved else own))
    return fields


@pytest.mark.usefixtures("hasty")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", CHOICES)
def test_a_random_hybrid_against_transformers(tmp_path, family, seed):
    fields, ids = save_random(tmp_path, family, seed), random_ids(100)
    expected = oracle_logits(load_oracle(tmp_path), ids)
    with jaxinfer.load(tmp_path, engine={"precision": "exact", "max_context": 512}) as llm:
        np.testing.assert_allclose(llm.logits(ids), expected, 0, 1e-3, err_msg=str(fields))
