"""Each key of a config.json means what it does in transformers."""

import copy
import dataclasses
import json
import random
import re

import numpy as np
import pytest
import transformers

import jaxinfer
from jaxinfer.converters import towers
from jaxinfer.converters.matching import family_and_config
from jaxinfer.models.registry import FAMILIES
from tests.support.oracle import load_oracle, oracle_logits, random_ids
from tests.support.tiny import FLAGSHIPS, HYBRIDS, edit_json, save_tiny

HARMLESS = {
    "about the file, or what transformers returns": """transformers_version architectures dtype
        output_hidden_states return_dict output_router_logits use_cache chunk_size_feed_forward
        num_logits_to_keep""",
    "multi-token prediction, which does not run": """num_mtp_layers mtp_layer_types
        num_nextn_predict_layers mtp_layers_block_type""",
    "the order or the precision of sums": """use_mamba_kernels chunk_size mamba_chunk_size
        mamba_ssm_cache_dtype moe_shared_expert_overlap residual_in_fp32""",
    "training": """initializer_range init_std attention_dropout dropout dropout_rate resid_pdrop
        embd_pdrop attn_pdrop activation_dropout encoder_layerdrop decoder_layerdrop layerdrop
        dropout_positions router_aux_loss_coef pretraining_tp apply_spec_augment mask_time_prob
        mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
        mask_feature_min_masks hidden_dropout_prob attention_probs_dropout_prob qa_dropout
        seq_classif_dropout embedding_dropout mlp_dropout initializer_cutoff_factor
        router_jitter_noise initializer_factor hidden_dropout rescale_prenorm_residual time_step_min
        time_step_max time_step_floor""",
    "other heads": """id2label label2id problem_type classifier_dropout classifier_proj_size
        use_weighted_layer_sum summary_type summary_use_proj summary_activation
        summary_proj_to_labels summary_first_dropout""",
    "read with the generation settings": """bos_token_id eos_token_id pad_token_id
        is_encoder_decoder decoder_start_token_id forced_eos_token_id""",
}
# By a pattern for the config's class.
HARMLESS_IN = {
    # Towers that never run
    "Glm5NextVision": ".*",
    "Glm5NextConfig": ".*token.*",
    "Gemma4(Unified)?Config": "video_token_id",  # it takes no video
    # The tokenizer's spellings find these tokens, and transformers fails if the two differ
    "Qwen|Gemma3Config|Mistral3|Idefics3|SmolVLM": ".*_token_(id|index)",
    # They only give tensors their shapes or values, and the file's are checked or used
    "Vision": "in_channels|num_channels",
    "Phi4MultimodalAudio": "ext_pw_out_channel|depthwise_.*|left_chunk|feature_layer",
    "Gemma4UnifiedVision": "output_proj_dims",
    "Qwen4(Exp|Moe)Text": "make_ngram_vocab_size_divisible_by|seed|split_ngram_parts",
    "Bert|MPNet|Roberta": "tie_word_embeddings|sinusoidal_pos_embds|head_dim|(cls|sep)_token_id",
    "Marian": "decoder_vocab_size|is_decoder",
    "GPT2": "add_cross_attention|reorder_and_upcast_attn",
    # For the masked tokens of pretraining, or read with a classifier's head
    "ModernBert": "decoder_bias|sparse_pred.*|deterministic_flash_attn|classifier_.*",
    # transformers computes the same whatever they are, or given what we refuse
    "Gemma[34]Text": "attn_logit_softcapping",
    "SiglipVision": "vision_use_head",  # Gemma 3 takes the states before it
    "Gemma4Vision": "attention_bias|max_position_embeddings",
    "Glm5NextText": "topk_group|head_dim",
    "Bart|T5": "is_decoder",
    "NemotronH": "attention_bias|expand|mamba_proj_bias|n_shared_experts",
    "Whisper": "scale_embedding",
    "Parakeet|Nemotron": "ctc_.*|max_position_embeddings",
}

# Where the defaults make no model.
_RUNNABLE = {name: {"vision_config": {"image_size": 896}} for name in ("idefics3", "smolvlm")}
_RUNNABLE["gemma3"] = {"vision_config": {"image_size": 896, "patch_size": 14}}
_RUNNABLE["glm4_moe"] = {"head_dim": 128}
_RUNNABLE["granitemoehybrid"] = {
    "layer_types": ["mamba", "attention"] * 16,
    "position_embedding_type": "rope",
}
_NOTHING = {"image": {}, "video": {}, "audio": {}}
_SWITCHED_ON = {"use_sliding_window": True, "layer_types": None, "max_window_layers": 1}
_SWITCHED_ON |= {"sliding_window": 64, "enable_moe_block": True, "top_k_experts": 2}
_SWITCHED_ON |= {"num_experts": 16, "moe_intermediate_size": 32}


def as_we_read(config_json):
    try:
        family, fields = family_and_config(config_json)
        kinds = towers.kinds_of(family)
        return fields, [
            towers.configure(kind.name, kind.read_config(config_json, _NOTHING), "")
            for kind in kinds
        ]
    except jaxinfer.Error as error:
        return error


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or 1, value + 1]
    if isinstance(value, dict) and "rope_theta" in value:
        return [value | {"rope_theta": 77.0}]
    return ["other", 2, [1], {"other": 1}]


def idle_keys(config_json, config, path=()):
    """The owner's keys that we read the same whatever their value."""
    usual = as_we_read(config_json)
    assert not isinstance(usual, Exception), usual
    for key in (field.name for field in dataclasses.fields(config)):
        if key in config.sub_configs:
            yield from idle_keys(config_json, getattr(config, key), (*path, key))
            continue
        changed = section = copy.deepcopy(config_json)
        for name in path:
            section = section[name]
        name = config.attribute_map.get(key, key)
        for value in other_values(section.get(name)):
            section[name] = value
            if as_we_read(changed) != usual:
                break
        else:
            yield type(config).__name__, key


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_acts_or_is_refused_or_is_harmless(family):
    parts = transformers.CONFIG_MAPPING[family].sub_configs
    given = {name: {} for name in parts}
    if family in ("qwen4_exp", "qwen4_moe"):
        given["text_config"] = copy.deepcopy(FLAGSHIPS["qwen4_exp"][1]) | {"eos_token_id": 1}
    given |= copy.deepcopy(_RUNNABLE.get(family, {}))
    config = transformers.AutoConfig.for_model(family, **given)
    config_json = json.loads(config.to_json_string(use_diff=False))
    text = config_json.get("text_config", config_json)
    if family.startswith(("qwen2", "qwen3", "gemma4")):
        text |= {key: value for key, value in _SWITCHED_ON.items() if key in text}
    if family.startswith("phi"):
        tables = {f"{length}_factor": [1.0] * 48 for length in ("short", "long")}
        text["rope_parameters"] = {"rope_type": "longrope", "rope_theta": 1e4} | tables
    if family in ("lfm2", "smollm3"):
        text["layer_types"] = None
    if family == "smollm3":
        text |= {"no_rope_layers": None, "use_sliding_window": True, "sliding_window": 64}
    for section in (config_json, text):  # either one ties them
        section["tie_word_embeddings"] = False
    anywhere = " ".join(HARMLESS.values()).split()
    unlisted = [
        (owner, key)
        for owner, key in idle_keys(config_json, config)
        if key not in anywhere
        and not any(re.search(c, owner) and re.fullmatch(k, key) for c, k in HARMLESS_IN.items())
    ]
    assert not unlisted


@pytest.mark.parametrize("key", [{"is_causal": False}, {"per_layer_config": {"1": {"skip": []}}}])
def test_what_any_config_may_have_is_refused_by_name(tiny_copy, key):
    edit_json(tiny_copy / "config.json", **key)
    with pytest.raises(jaxinfer.Error, match=next(iter(key))):
        jaxinfer.load(tiny_copy)


@pytest.mark.parametrize("key", ["time_step_limit", "mamba_dt_limit"])
def test_a_time_step_limit_is_refused_unless_no_float32_passes_it(key):
    """Nemotron 3 Ultra's is 1e308."""
    usual = json.loads(transformers.NemotronHConfig().to_json_string(use_diff=False))
    assert as_we_read(usual | {key: [0.0, 1e308]}) == as_we_read(usual)
    for limit in ([0.0, 100.0], [0.001, 1e308]):
        assert key in str(as_we_read(usual | {key: limit}))


def random_rope(rng, family, pairs):
    """In any of its layouts, with any of the keys left out that may be."""
    kinds = {
        "default": {},
        "linear": {"factor": 3.0},
        "dynamic": {"factor": 2.0},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "yarn": {"factor": rng.choice([4.0, None])},
        "longrope": {
            f"{length}_factor": [rng.uniform(1, 4) for _ in range(pairs)]
            for length in ("short", "long")
        },
    }
    kind = rng.choice(["default", "longrope"] if family == "phi3" else [*kinds, "yarn"])
    inner, outer = kinds[kind] | {rng.choice(["type", "rope_type"]): kind}, {}
    optional = {"attention_factor": 1.2} if kind in ("yarn", "longrope") else {}
    if kind == "yarn":
        optional |= {"beta_fast": 8.0, "beta_slow": 2.0, "mscale": 1.0, "mscale_all_dim": 0.5}
    inner |= {key: value for key, value in optional.items() if rng.random() < 0.4}
    for place in (inner, outer):
        if rng.random() < 0.5:
            place["rope_theta"] = rng.choice([300.0, 5000.0])
        if kind in ("llama3", "yarn", "longrope") and rng.random() < 0.6:
            place["original_max_position_embeddings"] = rng.choice([32, 64, 128])
    if family == "phi3":  # as in all of its published configs
        outer["original_max_position_embeddings"] = 64
    return outer | {rng.choice(["rope_scaling", "rope_parameters"]): inner}


def vary(rng, config_json, family):
    """Only keys that leave the weights' shapes as they are."""
    choices = {
        "rms_norm_eps": [1e-2],
        "norm_eps": [1e-2],
        "layer_norm_epsilon": [1e-2],
        "sliding_window": [16, 50],
        "use_sliding_window": [True, False],
        "max_window_layers": [0, 1],
        "norm_topk_prob": [True, False],
        "query_pre_attn_scalar": [8],
        "final_logit_softcapping": [3.0, None],
        "attn_logit_softcapping": [1.0],
        "reorder_and_upcast_attn": [True],
        "pretraining_tp": [2],
    }
    varied = dict(config_json)
    for key in sorted(choices.keys() & varied.keys()):
        if (chance := rng.random()) < 0.3:
            del varied[key]
        elif chance < 0.8:
            varied[key] = rng.choice(choices[key])
    if family in ("qwen2", "qwen3"):
        del varied["layer_types"]
    if family in ("llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "lfm2"):
        del varied["rope_parameters"]
        varied |= random_rope(rng, family, (varied.get("head_dim") or 16) // 2)
    return varied


@pytest.mark.exhaustive(
    when=lambda family, seeds: len(seeds) > 2 or family not in ("llama", "qwen2")
)
@pytest.mark.usefixtures("hasty")
@pytest.mark.parametrize("seeds", [range(2), range(2, 8)], ids=["few", "many"])
@pytest.mark.parametrize(
    "family", ["llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "lfm2", "gemma3", "gpt2"]
)
def test_random_configs_against_transformers(tmp_path, family, seeds):
    model_type, sizes = HYBRIDS.get(family, (family, {}))
    path, ids = save_tiny(tmp_path, model_type, **sizes) / "config.json", random_ids(100)
    saved = json.loads(path.read_text())
    for seed in seeds:
        path.write_text(json.dumps(vary(random.Random(f"{family} {seed}"), saved, family)))
        expected = oracle_logits(load_oracle(tmp_path), ids)
        with jaxinfer.load(tmp_path, engine={"precision": "exact"}) as llm:
            np.testing.assert_allclose(llm.logits(ids), expected, 0, 1e-3, err_msg=path.read_text())
