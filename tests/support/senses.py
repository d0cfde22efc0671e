"""Tiny models that both see and hear, made by transformers."""

import copy
import json

import peft
import torch
import transformers

from tests.support.tiny import FLAGSHIPS, SIZES, byte_tokenizer

_NAMES = ["boi", "image", "eoi", "boa", "audio", "eoa"]
_SPELLINGS = ["<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>"]
_TOKENS = {f"{name}_token": spelling for name, spelling in zip(_NAMES, _SPELLINGS, strict=True)}
IDS = {f"{name}_token_id": 259 + n for n, name in enumerate(_NAMES)}
TEXT = SIZES | {"vocab_size": 268, "max_position_embeddings": 4096, "pad_token_id": 256}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
# As Gemma's does, it trims each part.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text | trim }}{% else %}"
    "<|{{ p.type }}|>{% endif %}{% endfor %}{% endif %}</s>{% endfor %}<|turn|>assistant: "
)


def save_gemma(folder, standardize=True, hearing=None, seeing=None, **text):
    own = {"pad_token_id": 256, "tie_word_embeddings": True, "vocab_size_per_layer_input": 268}
    text = TEXT | FLAGSHIPS["gemma4"][1] | own | text
    vision = _TOWER | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32}
    vision |= {"patch_size": 4, "position_embedding_size": 1024}
    vision |= {"use_clipped_linears": True, "standardize": standardize}
    audio = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 8, "output_proj_dims": 96}
    config = transformers.Gemma4Config(
        text_config=copy.deepcopy(text),
        vision_config=vision | (seeing or {}),
        audio_config=audio | {"subsampling_conv_channels": [128, 8]} | (hearing or {}),
        tie_word_embeddings=True,
        eoa_token_index=IDS["eoa_token_id"],
        video_token_id=265,
        **IDS,
    )
    model = randomized(transformers.Gemma4ForConditionalGeneration, config)
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)
    return saved(model, folder, {"patch_size": 4, "max_soft_tokens": 70})


def save_phi(folder, hearing=None, seeing=None):
    vision = _TOWER | {"num_hidden_layers": 3, "image_size": 64, "crop_size": 64, "patch_size": 2}
    audio = _TOWER | {"num_blocks": 2, "nemo_conv_channels": 32, "bias_max_distance": 20}
    audio |= {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64}
    config = transformers.Phi4MultimodalConfig(
        vision_config=vision | {"image_token_id": IDS["image_token_id"]} | (seeing or {}),
        audio_config=audio | {"audio_token_id": IDS["audio_token_id"]} | (hearing or {}),
        **TEXT,
    )
    model = randomized(transformers.Phi4MultimodalForCausalLM, config)
    encoder = model.model.embed_tokens_extend.audio_embed.encoder
    encoder.encoder_embedding.global_mean.normal_(12, 1)
    encoder.encoder_embedding.global_invstd.uniform_(0.2, 0.4)
    saved(model, folder, {"patch_size": 2, "size": {"height": 64, "width": 64}, "dynamic_hd": 6})
    for name, rank in [("vision", 4), ("speech", 6)]:
        maps = r"model\.layers\.\d+\.\w+\.\w+_proj"
        lora = peft.LoraConfig(r=rank, target_modules=maps, init_lora_weights=False)
        peft.get_peft_model(copy.deepcopy(model), lora).save_pretrained(folder / f"{name}-lora")
    return folder


@torch.no_grad()
def randomized(kind, config):
    torch.manual_seed(0)
    model = kind(config)
    for name, weight in model.named_parameters():
        is_scale = "norm" in name and name.endswith("weight")
        spread = 0.3 if weight.squeeze().ndim == 1 else 1.5 * weight[0].numel() ** -0.5
        weight.normal_(float(is_scale), 0.5 if "position" in name or "bias_" in name else spread)
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            buffer.normal_(1, 0.3)
    return model


def saved(model, folder, processor):
    model.save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens(list(_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "pad_token": "<s>", "chat_template": TEMPLATE}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": _TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@torch.no_grad()
def sensed_by_oracle(folder, inputs, count, adapter=None):
    """The logits of the prompt, and so many greedy tokens."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, folder / adapter).merge_and_unload()
    inputs = {name: torch.tensor(values) for name, values in inputs.items()}
    reply = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return model(**inputs).logits[0].numpy(), reply[0, -count:].tolist()
