"""onnxruntime-genai folders of the models in senses.py."""

import copy
import json
import shutil
from functools import partial
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from safetensors.numpy import load_file

from tests.support.onnx_files import build_onnx, build_with_mobius
from tests.support.tiny import edit_json
from tests.support.vision_files import Embedding


def export_gemma(folder, out, provider):
    """By mobius, which expects the configs of an earlier transformers, and reads too few keys."""
    from mobius.components._gemma4_audio import Gemma4Attention

    audio, begin = (
        json.loads((folder / "config.json").read_text())["audio_config"],
        Gemma4Attention.__init__,
    )

    def configured(own, hidden, heads, *_):
        begin(own, hidden, heads, audio["attention_context_left"], audio["attention_logit_cap"])

    earlier = {"allow_global_per_layer_attribute_access": True, "global_head_dim": 64}
    with (
        mock.patch.multiple(transformers.Gemma4TextConfig, create=True, **earlier),
        mock.patch.object(Gemma4Attention, "__init__", configured),
    ):
        build_with_mobius(folder, out, provider)
    processor = out / "image_processor.json"
    processor.write_text(processor.read_text().replace("280", "70"))
    return out


class _Vision(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, pixels, mask):
        """What transformers does for each picture is here a loop within the graph."""
        inner = self.inner
        features = inner.get_img_features(pixels, mask.bool()).reshape(-1, 1, 16, 16, 64)
        rows = _with_ends(
            features, inner.sub_img_feature_extensor, inner.global_img_feature_extensor
        )
        return inner.img_projection_down(torch.nn.functional.gelu(inner.img_projection_up(rows)))


@torch.jit.script_if_tracing
def _with_ends(features, row_end, end):
    pieces = []
    for n in range(features.shape[0]):
        rows = torch.cat([features[n], row_end.repeat(1, 16, 1, 1)], 2)
        pieces.append(torch.cat([rows.reshape(1, -1, 64), end], 1))
    return torch.cat(pieces, 1)


class _Speech(_Vision):
    def forward(self, mel, mode):
        inner, x = self.inner, self.inner.encoder(mel, None)
        beside, alone = (
            getattr(inner, f"down_proj_for_{use}")(
                torch.nn.functional.gelu(getattr(inner, f"up_proj_for_{use}")(x))
            )
            for use in ("vision_speech", "speech")
        )
        return torch.where(mode == 1, beside, alone)


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(_, x, matrix, bias, mask):
        return x + 0

    @staticmethod
    def symbolic(graph, *operands):
        (absent := graph.op("prim::Constant")).setType(torch.OptionalType.ofTensor())
        *own, mask = operands
        return graph.op("com.microsoft::Attention", *own, absent, absent, mask, num_heads_i=2)


def _fuse_attention(towers):
    """Into the nodes that ONNX Runtime's optimizer makes of the exports of an earlier torch."""

    def packed(own, hidden_states, attention_mask, **_):
        mixed = _Packed.apply(hidden_states, own.matrix, own.bias, attention_mask)
        return own.out_proj(mixed), None

    def apart(own, x, mask):
        given = [x @ getattr(own, f"{name}_proj").weight.T for name in "qkv"]
        how = {"attrs": {"num_heads": 2}, "dtype": x.dtype, "shape": x.shape, "version": 1}
        node = "com.microsoft::MultiHeadAttention"
        mixed = torch.onnx.ops.symbolic(node, [*given, own.bias, None, mask], **how)
        return own.o_proj(mixed)

    # Its NumPy calls cannot be traced, and a model that does not stream is masked nowhere.
    towers.audio_embed.encoder._streaming_mask = lambda frames, rows, *_: torch.ones(
        rows, frames, frames, dtype=torch.bool
    )
    for own in (module for module in towers.modules() if hasattr(module, "q_proj")):
        maps = own.q_proj, own.k_proj, own.v_proj
        own.matrix = torch.nn.Parameter(torch.cat([each.weight for each in maps]).T.contiguous())
        own.bias = torch.nn.Parameter(torch.cat([each.bias for each in maps]))
        own.forward = partial(apart if hasattr(own, "o_proj") else packed, own)


def export_phi(folder, out, precision, *, is_fused=False):
    """In the layout of Microsoft's published folder, but from transformers' modules."""
    kind = transformers.Phi4MultimodalForCausalLM
    model = kind.from_pretrained(folder, attn_implementation="eager")
    config, towers = model.config, model.model.embed_tokens_extend
    _export_text(model, folder, out, precision)
    if is_fused:
        _fuse_attention(towers)
    graphs = {
        "vision": (_Vision(towers.image_embed), torch.zeros(2, 3, 64, 64), torch.ones(2, 32, 32)),
        "speech": (_Speech(towers.audio_embed), torch.zeros(1, 40, 80), torch.tensor([1])),
    }
    sections = {}
    for (name, (module, *given)), how in zip(graphs.items(), ["clip", "conformer"], strict=True):
        path = out / f"{name}.onnx"
        frames = {"dynamic_shapes": [{1: torch.export.Dim.AUTO}, None], "verbose": False}
        options = frames if name == "speech" else {"dynamo": False, "autograd_inlining": False}
        torch.onnx.export(module.eval(), tuple(given), path, **options)
        optimize_model(str(path), how, 2, 64, opt_level=0).save_model_to_file(str(path))
        sections[name] = {"filename": path.name, "adapter_filename": f"{name}.onnx_adapter"}
    torch.onnx.export(
        Embedding(model.get_input_embeddings()),
        (torch.tensor([[1, 261]]), torch.zeros(1, 64)),
        out / "embedding.onnx",
        input_names=["input_ids", "audio_features"],
        output_names=["inputs_embeds"],
        dynamic_axes={"input_ids": [0, 1], "audio_features": [0]},
        dynamo=False,
    )
    sections |= {"type": "phi4mm", "embedding": {"filename": "embedding.onnx"}}
    sections["image_token_id"] = config.vision_config.image_token_id
    sections["audio_token_id"] = config.audio_config.audio_token_id
    stated = json.loads((out / "genai_config.json").read_text())["model"]
    edit_json(out / "genai_config.json", model=stated | sections)
    crops = {"operation": {"type": "Phi4VisionDynamicPreprocess", "attrs": {"dynamic_hd": 6}}}
    mel = {"operation": {"type": "Phi4AudioEmbed", "attrs": {"stft_normal/n_fft": 512}}}
    edit_json(out / "processor_config.json", processor={"transforms": [crops]})
    edit_json(out / "audio_processor_config.json", feature_extraction={"sequence": [mel]})
    shutil.copy(folder / "config.json", out)
    return out


def _export_text(model, folder, out, precision):
    """The builder's graph, with a branch beside each product whose weights are also inputs."""
    fields = {
        k: v for k, v in model.config.to_dict().items() if not k.endswith(("_config", "type"))
    }
    text = transformers.Phi3ForCausalLM(transformers.Phi3Config(**copy.deepcopy(fields)))
    text.load_state_dict(model.state_dict(), strict=False)
    text.save_pretrained(source := out.with_name("text"))
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, source)
    build_onnx(source, out, precision, "exclude_embeds=true")
    graph = (whole := onnx.load(out / "model.onnx")).graph
    adapters = {name: _adapter(folder / f"{name}-lora", precision) for name in ("vision", "speech")}
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.name.partition("/MatMul")[0]) + ".A" in adapters["vision"][0]:
            down, up = (adapters["vision"][0][f"{name}.{half}"] for half in "AB")
            down.input[0], up.input[0], result = node.input[0], down.output[0], node.output[0]
            node.output[0] += "/base"
            nodes += [down, up, helper.make_node("Add", [node.output[0], up.output[0]], [result])]
    graph.ClearField("node")
    graph.node.extend(nodes)
    for name, values in adapters["vision"][1].items():
        graph.initializer.append(tensor := numpy_helper.from_array(0 * values, name))
        graph.input.append(
            helper.make_tensor_value_info(name, tensor.data_type, [None] * values.ndim)
        )
    onnx.save(whole, out / "model.onnx")
    for name, (_, tensors) in adapters.items():
        value_of = onnxruntime.OrtValue.ortvalue_from_numpy
        (file := onnxruntime.AdapterFormat()).set_parameters(
            {name: value_of(values) for name, values in tensors.items()}
        )
        file.export_adapter(str(out / f"{name}.onnx_adapter"))


def _adapter(folder, precision):
    """A node for each half of each map, and their weights."""
    config, weights = json.loads((folder / "adapter_config.json").read_text()), {}
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        path, half = name.removeprefix("base_model.model").replace("self_", "").split(".lora_")
        path = path.replace(".", "/").replace("layers/", "layers.")
        values = values.T * (config["lora_alpha"] / config["r"] if half[0] == "B" else 1)
        parts = (
            [path.replace("gate_up", x) for x in ("gate", "up")] if "gate_up" in path else [path]
        )
        pieces = np.hsplit(values, len(parts)) if half[0] == "B" else [values] * len(parts)
        weights |= {f"{p}.{half[0]}": x.copy() for p, x in zip(parts, pieces, strict=True)}
    nodes = [helper.make_node("MatMul", ["x", name], [f"{name}/y"], name) for name in weights]
    tensors = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    model = helper.make_model(helper.make_graph(nodes, "adapter", [], outputs, tensors))
    if precision == "int4":
        (quantizer := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)).process()
        model = quantizer.model.model
    by_name = {node.output[0].removesuffix("/y"): node for node in model.graph.node}
    return by_name, {t.name: numpy_helper.to_array(t).copy() for t in model.graph.initializer}


def adapted_logits(folder, adapter, ids):
    """ONNX Runtime's, with integer weights multiplying float32 activations."""
    model, options = onnx.load(folder / "model.onnx"), onnxruntime.RunOptions()
    for attribute in (
        a for n in model.graph.node for a in n.attribute if a.name == "accuracy_level"
    ):
        attribute.i = 1
    (weights := onnxruntime.LoraAdapter()).Load(str(folder / f"{adapter}.onnx_adapter"))
    options.add_active_adapter(weights)
    given = {"input_ids": [ids], "audio_features": np.zeros((0, 64), "f")}
    (embedded,) = onnxruntime.InferenceSession(folder / "embedding.onnx").run(None, given)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {x.name: np.zeros((1, 2, 0, 16), "f") for x in session.get_inputs()}
    feeds |= {"inputs_embeds": embedded, "attention_mask": [[1] * len(ids)]}
    return session.run(["logits"], feeds, options)[0][0]
