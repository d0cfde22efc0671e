"""A vision model's twins: a GGUF with its mmproj, and an onnxruntime-genai folder."""

import json
import shutil

import gguf
import numpy as np
import onnx
import torch
import transformers
from onnx import helper, numpy_helper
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


class Embedding(torch.nn.Module):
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


def _exportable(folder):
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, attn_implementation="eager").model


def save_genai_folder(folder, out):
    """The decoder is the builder's. The other two graphs are torch's, as in Olive's recipes."""
    build_onnx(folder, out, "fp32", "exclude_embeds=true")
    model = _exportable(folder)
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
        Embedding(model.get_input_embeddings()),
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


class _Blocks(torch.nn.Module):
    """For a frame of one size, whose angles are constants: the runtime gives it nothing else."""

    def __init__(self, blocks, given):
        super().__init__()
        self.blocks, self.given = blocks, given

    def forward(self, x):
        for block, options in zip(self.blocks, self.given, strict=True):
            x = block(x, **options)
        return x


def split_tower(folder, out):
    """Replaces the tower of a Qwen2.5-VL's genai folder with a pipeline."""
    visual, given = _exportable(folder).visual.requires_grad_(False), []
    hooks = [
        block.register_forward_pre_hook(lambda _, __, named: given.append(named), with_kwargs=True)
        for block in visual.blocks
    ]
    visual(x := torch.zeros(16, 6 * visual.patch_size**2), torch.tensor([[1, 4, 4]]))
    for hook in hooks:
        hook.remove()
    modules = visual.patch_embed, _Blocks(visual.blocks, given), visual.merger
    stages = {}
    for name, module in zip(("patch_embed", "vision_attn", "patch_merger"), modules, strict=True):
        stages[name] = {"filename": f"{name}.onnx", "inputs": ["x"], "outputs": ["y"]}
        stages[name]["run_on_cpu"] = name != "vision_attn"
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (x,), out / f"{name}.onnx", dynamo=False, **names)
        x = module(x)
    vision = (config := json.loads((out / "genai_config.json").read_text()))["model"]["vision"]
    (out / vision.pop("filename")).unlink()
    vision |= {"pipeline": [stages], "window_size": visual.window_size}
    (out / "genai_config.json").write_text(json.dumps(config))


def quantize_tower(path, **options):
    """To int4. Gives the tensors that it changed, as onnxruntime reads them back."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = _without_gemms(onnx.load(path))
    quantizer = MatMulNBitsQuantizer(model, op_types_to_quantize=("MatMul", "Gather"), **options)
    quantizer.process()
    onnx.save(model := quantizer.model.model, path)
    nodes = (node for node in model.graph.node if node.domain == "com.microsoft")
    return dict(_dequantized(model, node) for node in nodes)


def _without_gemms(model):
    """The quantizer passes over a Gemm."""
    stored, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type != "Gemm":
            nodes.append(node)
            continue
        (x, matrix, bias), product = node.input, f"{node.name}/product"
        values = numpy_helper.to_array(stored[matrix])
        stored[matrix].CopyFrom(numpy_helper.from_array(values.T, matrix))
        nodes.append(helper.make_node("MatMul", [x, matrix], [product], node.name))
        nodes.append(helper.make_node("Add", [product, bias], node.output))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _dequantized(model, node):
    import onnxruntime

    stored = {t.name: t for t in model.graph.initializer if t.name in node.input}
    if is_product := node.op_type == "MatMulNBits":
        given, name = node.input[:2]
        x = np.eye(helper.get_node_attr_value(node, "K"), dtype="f")
    else:
        name, given = node.input[:2]
        x = np.arange(stored[name].dims[0])
    inputs = [helper.make_tensor_value_info(given, helper.np_dtype_to_tensor_dtype(x.dtype), None)]
    outputs = [helper.make_empty_tensor_value_info(node.output[0])]
    graph = helper.make_graph([node], "one", inputs, outputs, stored.values())
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    (values,) = onnxruntime.InferenceSession(alone.SerializeToString()).run(None, {given: x})
    return name.removesuffix("_Q4"), torch.tensor(values.T if is_product else values).contiguous()


def edit_tensors(folder, change):
    """`change` is given each name, from `visual.` on for the tower's. None drops a tensor."""
    tensors = load_file(path := folder / "model.safetensors")
    changed = {name: change(name.removeprefix("model."), x.clone()) for name, x in tensors.items()}
    save_file({name: x for name, x in changed.items() if x is not None}, path)
