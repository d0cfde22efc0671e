"""A vision model's twins: a GGUF with its mmproj, and an onnxruntime-genai folder."""

import json
import shutil

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.gguf_files import finish, save_gguf
from tests.support.onnx_files import build_onnx
from tests.support.vision import IMAGE, START, VIDEO


def save_gguf_pair(folder, out):
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    shutil.copytree(folder, text := out / "text")
    for name, values in load_file(folder / "model.safetensors").items():
        tensors[name.replace("language_model.", "").replace("model.visual", "visual")] = values
    save_file({n: x for n, x in tensors.items() if "visual" not in n}, text / "model.safetensors")
    is_older, own = config["model_type"] == "qwen2_5_vl", config["text_config"]
    own["model_type"] = "qwen2vl" if is_older else "qwen3vl"
    (text / "config.json").write_text(json.dumps(own))
    sections = [*own["rope_parameters"]["mrope_section"], 0]
    model = save_gguf(text, out / "a.gguf", edit=lambda w: w.add_rope_dimension_sections(sections))

    vision, writer = config["vision_config"], gguf.GGUFWriter(out / "mmproj-F32.gguf", "clip")
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    writer.add_clip_projector_type("qwen2.5vl_merger" if is_older else "qwen3vl_merger")
    writer.add_vision_block_count(vision["depth"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_head_count(vision["num_heads"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    writer.add_vision_min_pixels(processor["size"]["shortest_edge"])
    writer.add_vision_max_pixels(processor["size"]["longest_edge"])
    tapped = vision.get("deepstack_visual_indexes", [])
    if is_older:
        writer.add_vision_n_wa_pattern(vision["fullatt_block_indexes"][0] + 1)
    else:
        writer.add_vision_is_deepstack_layers([n in tapped for n in range(vision["depth"])])
    for name in (name for name in tensors if "visual" in name):
        for theirs, values in _projector_tensors(name, tensors[name].numpy(), tapped, is_older):
            writer.add_tensor(theirs, np.ascontiguousarray(values))
    finish(writer)
    return model


def _projector_tensors(name, values, tapped, splits_qkv):
    names, words = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8), name.split(".")
    if "deepstack" in name:
        kind = words[3].removeprefix("linear_")
        return [(f"v.deepstack.{tapped[int(words[2])]}.{kind}.{words[4]}", values)]
    if values.ndim == 5:
        return [
            ("v.patch_embd.weight", values[:, :, 0]),
            ("v.patch_embd.weight.1", values[:, :, 1]),
        ]
    for newer, older in [("norm", "ln_q"), ("linear_fc1", "mlp.0"), ("linear_fc2", "mlp.2")]:
        name = name.replace(f"merger.{newer}", f"merger.{older}")
    parts = {name: values}
    if splits_qkv and "qkv" in name:
        parts = dict(zip((name.replace("qkv", x) for x in "qkv"), np.split(values, 3), strict=True))
    return [(names.get_name(n, try_suffixes=(".weight", ".bias")), x) for n, x in parts.items()]


class _Embedding(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, ids, features):
        embedded = self.table(ids)
        return embedded.masked_scatter((ids == IMAGE)[..., None].expand_as(embedded), features)


class _Tower(torch.nn.Module):
    def __init__(self, visual):
        super().__init__()
        self.visual, rope = visual, visual.rotary_emb
        rope.inv_freq = torch.nn.Parameter(rope._buffers.pop("inv_freq"))  # or tracing folds it

    def forward(self, pixels, grid):
        return self.visual(pixels, grid).pooler_output


def save_genai_folder(folder, out):
    """The decoder is the builder's. The other two graphs are torch's, as in Olive's recipes."""
    build_onnx(folder, out, "fp32", "exclude_embeds=true")
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_pretrained(folder, attn_implementation="eager").model
    patch = model.config.vision_config.patch_size
    pixels, grid = torch.zeros(16, 6 * patch**2), torch.tensor([[1, 4, 4]])
    torch.onnx.export(
        _Tower(model.visual),
        (pixels, grid),
        out / "vision.onnx",
        input_names=["pixel_values", "image_grid_thw"],
        output_names=["image_features"],
        do_constant_folding=False,
        dynamo=False,
    )
    torch.onnx.export(
        _Embedding(model.get_input_embeddings()),
        (torch.tensor([[1, IMAGE]]), torch.zeros(1, 64)),
        out / "embedding.onnx",
        input_names=["input_ids", "image_features"],
        output_names=["inputs_embeds"],
        dynamic_axes={"input_ids": [0, 1], "image_features": [0]},
        dynamo=False,
    )
    config = json.loads((path := out / "genai_config.json").read_text())
    config["model"] |= {
        "embedding": {"filename": "embedding.onnx", "outputs": {"inputs_embeds": "inputs_embeds"}},
        "vision": {"filename": "vision.onnx", "spatial_merge_size": 2, "patch_size": patch},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": START,
    }
    path.write_text(json.dumps(config))
    given = json.loads((folder / "preprocessor_config.json").read_text())
    steps = {
        "Resize": dict(zip(("min_pixels", "max_pixels"), given["size"].values(), strict=True)),
        "Normalize": {"mean": given["image_mean"], "std": given["image_std"]},
    }
    transforms = [{"operation": {"type": name, "attrs": attrs}} for name, attrs in steps.items()]
    (out / "processor_config.json").write_text(
        json.dumps({"processor": {"transforms": transforms}})
    )
    return out
