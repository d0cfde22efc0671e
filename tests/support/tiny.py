"""Tiny random models, made and saved by transformers."""

import copy
import json
import re
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.oracle import model_class

SPECIAL = ["<s>", "</s>", "<|turn|>"]
BOS, EOS, VOCABULARY = 256, 257, 261
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_GEMMA3 = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 32,
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
# With this many heads in an index, no two blocks tie at a score of zero.
_FLASH_NEXT = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32, "hc_lowrank": 32}
_FLASH_NEXT |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_FLASH_NEXT |= {"indexer_budget": 32, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
_FLASH_NEXT |= {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
_FLASH_NEXT |= {"split_ngram_parts": 4, "num_hidden_layers": 3}
_FLASH_NEXT["layer_types"] = ["indexed_attention", "linear_attention", "indexed_attention"]
_GLM = {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 3}
_GLM |= {"moe_intermediate_size": 32, "kv_lora_rank": 64, "q_lora_rank": 96, "v_head_dim": 32}
_GLM |= {"qk_nope_head_dim": 64, "index_topk": 32, "index_head_dim": 32, "index_kpool": 4}
_GLM |= {"linear_head_dim": 32, "linear_num_heads": 4, "swiglu_limit": 1.5, "num_hidden_layers": 3}
_GLM["layer_types"] = _FLASH_NEXT["layer_types"]
_GLM["mlp_layer_types"] = ["dense", "sparse", "sparse"]
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 40, "pad_token_id": 259}
_GEMMA4 |= {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4 |= {"final_logit_softcapping": 8.0, "tie_word_embeddings": False}
_GEMMA4["layer_types"] = [
    f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
]
# By our name of the family, what `save_tiny` takes.
FLAGSHIPS = {
    "qwen4_exp": ("qwen4_exp_text", _FLASH_NEXT),
    "glm5_next": ("glm5_next_text", _GLM),
    "gemma4": ("gemma4_text", _GEMMA4),
}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
    "gemma3": ("gemma3_text", _GEMMA3),
}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_ROUTED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 96}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 64}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_YARN |= {"rope_theta": 5000.0}
_MSCALED = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
_PLAIN = {"rope_type": "default", "rope_theta": 5000.0}
_LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 3}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
_GRANITE |= {"logits_scaling": 0.7}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 32, "shared_intermediate_size": 64}
_MAMBA |= {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
_NEMOTRON = _ROUTED | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 32}
_NEMOTRON |= {"n_groups": 2, "head_dim": 32, "moe_shared_expert_intermediate_size": 64}
_QWEN4 = {key: its for key, its in _FLASH_NEXT.items() if not re.search("expert|moe|ple|gram", key)}
OTHERS = {
    "mixtral": ("mixtral", _LOCAL),
    "ministral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": _MSCALED | {"llama_4_scaling_beta": 0.5}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "olmo3": (
        "olmo3",
        {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
        | {"rope_parameters": {"sliding_attention": _PLAIN, "full_attention": _YARN}},
    ),
    "granite": ("granite", _GRANITE),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE | _MAMBA | _LOCAL),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "ME*M"}),
    "gpt_oss": (
        "gpt_oss",
        _LOCAL
        | {"head_dim": 32, "sliding_window": 40, "intermediate_size": 64}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT | {"first_k_dense_replace": 1, "rope_parameters": _MSCALED},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"n_group": 1, "topk_group": 1}),
    "glm4_moe": (
        "glm4_moe",
        _ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "minimax_m2": ("minimax_m2", _LOCAL | {"head_dim": 32, "rotary_dim": 16}),
    "lfm2_moe": ("lfm2_moe", HYBRIDS["lfm2"][1] | _EXPERTS | {"num_dense_layers": 1}),
    "qwen3_next": (
        "qwen3_next",
        HYBRIDS["qwen3_5_moe"][1] | {"rope_parameters": _PLAIN | {"partial_rotary_factor": 0.5}},
    ),
    "qwen4": ("qwen4_text", _QWEN4),
    "qwen4_moe": ("qwen4_moe_text", _FLASH_NEXT),
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save_tiny(folder, family, *, dtype=torch.float32, shard_size="1GB", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SIZES | config))
    if family == "glm5_next_text":  # which has a head only together with its vision tower
        tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
        tower |= {"intermediate_size": 32, "projection_intermediate_size": 32}
        config = transformers.Glm5NextConfig(text_config=config.to_dict(), vision_config=tower)
    model = model_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():  # norms and biases too
            is_scale = ("norm" in name or "ln_" in name) and name.endswith("weight")
            mean = -2.0 if name.endswith("A_log") else is_scale * weight.mean().item()  # 1 + w or w
            fan_in = weight.shape[-1] if weight.ndim == 3 else weight.shape[weight.ndim > 1]
            weight.normal_(mean, 0.3 if weight.ndim == 1 else 1.5 * fan_in**-0.5)
            if name.endswith(("sinks", "gate_up_proj_bias")):  # enough to matter, and to be clipped
                weight *= 15
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer += 0.2 * torch.randn(buffer.shape)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_vision_tower(text_folder, folder):
    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    tower = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_hidden_layers": 1}
    tower |= {"num_heads": 2, "num_attention_heads": 2, "out_hidden_size": 64, "image_size": 64}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder, save_original_format="gemma" in config.model_type)
    for file in text_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def fill_vocabulary(folder):
    """With a token for each row, as llama.cpp's converter drops Gemma's other rows."""
    config, path = json.loads((folder / "config.json").read_text()), str(folder / "tokenizer.json")
    tokenizer, rows = Tokenizer.from_file(path), config.get("text_config", config)["vocab_size"]
    tokenizer.add_special_tokens([f"<spare{n}>" for n in range(tokenizer.get_vocab_size(), rows)])
    tokenizer.save(path)


def edit_json(path, *removed, **changed):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in removed} | changed))


ABSENT = object()


def drawn(rng, choices):
    """A value for each key, unless it draws ABSENT. A tuple of keys draws all their values."""
    fields = {}
    for keys, options in choices.items():
        values = rng.choice(options)
        fields |= zip(keys, values, strict=True) if isinstance(keys, tuple) else {keys: values}
    return {key: value for key, value in fields.items() if value is not ABSENT}


def as_mxfp4(tensors, seed=0):
    """gpt-oss's, with random experts in the form in which they are published."""
    random, packed = torch.Generator().manual_seed(seed), {}
    for name, (experts, inputs, outputs) in (
        (n, x.shape) for n, x in tensors.items() if x.ndim == 3
    ):
        shape, how = (experts, outputs, inputs // 32), {"generator": random, "dtype": torch.uint8}
        exponent = 125 - inputs.bit_length() // 2
        packed[f"{name}_scales"] = torch.randint(exponent, exponent + 2, shape, **how)
        words = torch.empty((*shape, 2), dtype=torch.int64).random_(
            -(2**63), None, generator=random
        )
        packed[f"{name}_blocks"] = words.view(torch.uint8)
    return {name: x for name, x in tensors.items() if x.ndim != 3} | packed
