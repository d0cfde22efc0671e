"""Tiny models with the towers of SmolVLM, Gemma 3, Mistral 3 and Gemma 4."""

import copy
import json
import re

import transformers
from safetensors.numpy import load_file, save_file

from tests.support.senses import IDS, TEXT, randomized, save_gemma, saved
from tests.support.tiny import FLAGSHIPS, HYBRIDS, OTHERS, byte_tokenizer, edit_json

_SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_SIGLIP |= {"num_hidden_layers": 3, "patch_size": 4}
_TEXT = TEXT | {"vocab_size": 288}
# llama.cpp's converter takes for granted that every sixth layer is a global one.
GEMMA3 = HYBRIDS["gemma3"][1] | {"num_hidden_layers": 6, "layer_types": None}
_PARTS = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}PICTURE"
    "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}<|turn|>assistant: "
)


def _saved(kind, config, folder, tokens, image, named=None, **processor):
    """The first of the tokens marks a picture in the template."""
    randomized(kind, config).save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "pad_token": "<s>", "extra_special_tokens": named or {}}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings["chat_template"] = _PARTS.replace("PICTURE", tokens[0])
    for name, content in [
        ("tokenizer", settings),
        ("preprocessor", image),
        ("processor", processor),
    ]:
        (folder / f"{name}_config.json").write_text(json.dumps(content))
    return folder


def save_smolvlm(folder):
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        vision_config=_SIGLIP | {"image_size": 32},
        image_token_id=259,
        pad_token_id=256,
    )
    tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    tokens += [f"<row_{row}_col_{column}>" for row in "123" for column in "123"]
    image = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    image |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image["image_processor_type"] = "Idefics3ImageProcessor"
    kind, own = (
        transformers.Idefics3ForConditionalGeneration,
        {"processor_class": "Idefics3Processor"},
    )
    return _saved(kind, config, folder, tokens, image, image_seq_len=16, **own)


def save_gemma3(folder):
    config = transformers.Gemma3Config(
        text_config=copy.deepcopy(_TEXT | GEMMA3 | {"final_logit_softcapping": None}),
        vision_config=_SIGLIP | {"image_size": 96, "vision_use_head": False},
        mm_tokens_per_image=144,
        **{"boi_token_index": 259, "eoi_token_index": 260, "image_token_index": 261},
    )
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    named["image_token"] = "<image_soft_token>"
    image = {"size": {"height": 96, "width": 96}, "image_seq_length": 144, "resample": 2}
    image |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    kind, tokens = transformers.Gemma3ForConditionalGeneration, [*named.values(), "<pad>"]
    _saved(kind, config, folder, tokens, image, named, image_seq_length=144)
    tensors = load_file(path := folder / "model.safetensors")  # as they were published
    save_file(
        {re.sub("^vision_tower", "vision_tower.vision_model", n): x for n, x in tensors.items()},
        path,
    )
    return folder


def save_mistral3(folder):
    config = transformers.Mistral3Config(
        text_config=copy.deepcopy(_TEXT | OTHERS["ministral3"][1] | {"model_type": "ministral3"}),
        vision_config=_SIGLIP | {"image_size": 80, "hidden_act": "silu", "head_dim": 32},
        image_token_index=259,
    )
    image = {
        "size": {"longest_edge": 80},
        "patch_size": 4,
        "image_mean": [0.4] * 3,
        "image_std": [0.3] * 3,
    }
    kind, tokens = (
        transformers.Mistral3ForConditionalGeneration,
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    )
    return _saved(kind, config, folder, tokens, image, patch_size=4, spatial_merge_size=2)


def save_gemma4(folder):
    """As its larger sizes are."""
    plain = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
    return _as_published(save_gemma(folder, use_bidirectional_attention="vision", **plain))


def _as_published(folder):
    """A GGUF has no key for the number of tokens."""
    colours = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    edit_json(folder / "preprocessor_config.json", "max_soft_tokens", **colours)
    return folder


def save_gemma4_unified(folder):
    text = {key: its for key, its in FLAGSHIPS["gemma4"][1].items() if "per_layer" not in key}
    text |= {"pad_token_id": 256, "tie_word_embeddings": True, "num_kv_shared_layers": 0}
    config = transformers.Gemma4UnifiedConfig(
        text_config=copy.deepcopy(TEXT | text),
        vision_config={"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64},
        audio_config={},
        eoa_token_index=IDS["eoa_token_id"],
        video_token_id=265,
        **IDS,
    )
    model = randomized(transformers.Gemma4UnifiedForConditionalGeneration, config)
    return _as_published(saved(model, folder, {"patch_size": 4}))


SAVERS = {
    "smolvlm": save_smolvlm,
    "gemma3": save_gemma3,
    "mistral3": save_mistral3,
    "gemma4": save_gemma4,
    "gemma4_unified": save_gemma4_unified,
    "small gemma4": lambda folder: _as_published(save_gemma(folder, pad_token_id=0)),
}
