"""Tiny vision models made by transformers, and pictures to show them."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tiny import FLAGSHIPS, HYBRIDS, SIZES, byte_tokenizer

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START, END, IMAGE, VIDEO = range(259, 263)
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}"
    "<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
_TOWER = {"depth": 3, "hidden_size": 96, "num_heads": 4, "intermediate_size": 80}
_QWEN3 = _TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2]}
_ROPE = {"rope_type": "default", "rope_theta": 5000.0}
_VL = {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2]}}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
FAMILIES = {
    "qwen2_5_vl": (
        {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}},
        _TOWER | {"fullatt_block_indexes": [2], "tokens_per_second": 2},
    ),
    "qwen3_vl": (_VL, _QWEN3),
    "qwen3_5": (HYBRIDS["qwen3_5"][1], _TOWER | {"num_position_embeddings": 36}),
}


def save_seeing(folder, family, **tower):
    known = FAMILIES | {"qwen3_vl_moe": (_VL | _EXPERTS, _QWEN3)}
    text, vision = known.get(family) or (FLAGSHIPS[family][1], FAMILIES["qwen3_5"][1])
    ids = {"vision_start": START, "vision_end": END, "image": IMAGE, "video": VIDEO}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=json.loads(json.dumps(SIZES | text | {"vocab_size": 264})),
        vision_config=vision | {"out_hidden_size": 64} | tower,
        tie_word_embeddings=False,
        **{f"{name}_token_id": number for name, number in ids.items()},
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_scale = ("norm" in name or "ln_" in name) and name.endswith("weight")
            mean = -2.0 if name.endswith("A_log") else is_scale * weight.mean().item()
            weight.normal_(mean, 0.3 if weight.ndim == 1 else 1.5 * weight[0].numel() ** -0.5)
    model.save_pretrained(folder)
    (tokenizer := byte_tokenizer()).add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    processor = {"patch_size": config.vision_config.patch_size, "merge_size": 2}
    processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
    for name, most in [("", 70_000), ("video_", 10**6)]:
        size = {"size": {"shortest_edge": 4000, "longest_edge": most}}
        (folder / f"{name}preprocessor_config.json").write_text(json.dumps(processor | size))
    return folder


def picture(height, width, seed=0):
    """Smooth, as photographs are."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def film(
    images,
    rate=5,
    format="matroska",
    codec="ffv1",
    pixels="bgr0",
    display=None,
    ticks=None,
    aspect=None,
):
    """`display` is a player's turn to the left in degrees, and whether it then mirrors."""
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.pix_fmt = images[0].size, pixels
        if display:
            stream.set_display_rotation(*display)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        frames = list(map(av.VideoFrame.from_image, images))
        for frame, tick in zip(frames, ticks or [], strict=False):
            frame.pts = tick
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    return file.getvalue()


def processed(jobs):
    """What transformers' processor makes of each job, which is what `processor.run` takes.

    For a job of a folder alone, the keys that it knows.
    """
    command = [sys.executable, Path(__file__).with_name("processor.py")]
    done = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def processed_image(folder, messages, image):
    """As `processed`, for one image and without its slow start."""
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)([image])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = np.array(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)
    ids = ids.repeat(np.where(ids == IMAGE, len(inputs["pixel_values"]) // 4, 1))[None]
    inputs = {name: np.asarray(values) for name, values in inputs.items()}
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).astype(int)}


@torch.no_grad()
def seen_by_oracle(folder, inputs, count):
    """The logits of the prompt, and so many greedy tokens."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = {name: torch.tensor(values) for name, values in inputs.items()}
    reply = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return model(**inputs).logits[0].numpy(), reply[0, -count:].tolist()
