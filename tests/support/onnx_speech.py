"""Transducer folders for onnxruntime-genai, exported by torch from transformers' modules."""

import json
import warnings
from unittest import mock

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from tests.support.speech import BLANK, conformer_class, recorded

_MASKING = (  # which cannot be traced
    "transformers.models.nemotron_asr_streaming.modeling_nemotron_asr_streaming"
    ".create_bidirectional_mask"
)


class _Graph(torch.nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model, self.forward = model, run


def export_transducer(source, out, *, folds=True):
    """The graphs are divided as NeMo's are. A streaming encoder gets no mask and no caches."""
    config = json.loads((source / "config.json").read_text())
    model = conformer_class(config["model_type"]).from_pretrained(
        source, attn_implementation="eager"
    )
    c, is_tdt = model.config, config["model_type"] == "parakeet_tdt"
    for layer in () if folds else model.encoder.layers:  # a node between keeps the norm apart
        layer.conv.norm.register_forward_pre_hook(lambda _, x: x[0].clamp(-1e9, 1e9))

    def encode(mel, length, language=None):
        x = model.encoder(mel.transpose(1, 2) if is_tdt else mel).last_hidden_state
        if language is not None:
            told = torch.nn.functional.one_hot(language, c.num_prompts).float()
            x = model.prompt_projector(torch.cat([x, told.expand(1, x.shape[1], -1)], -1))
        return x.transpose(1, 2) if is_tdt else x, (length + 7) // 8

    def predict(targets, count, *state):
        x, state = model.decoder.lstm(model.decoder.embedding(targets), state)
        return x.transpose(1, 2), count + 0, *state

    def join(frame, prediction):
        x = model.encoder_projector(frame) + model.decoder.decoder_projector(prediction)
        return model.joint.head(x.relu()).log_softmax(-1)

    encoder, bins, one = c.encoder_config, c.encoder_config.num_mel_bins, torch.tensor([1])
    mel, state = torch.zeros(1, 64, bins), torch.zeros(2, c.num_decoder_layers, 1, 32)
    heard = {"audio_features": mel.transpose(1, 2) if is_tdt else mel, "length": one}
    heard |= {"lang_id": one} if hasattr(c, "num_prompts") else {}
    said = {"targets": one[None], "count": one, "h": state[0], "c": state[1]}
    joined = {"frame": torch.zeros(1, 1, encoder.hidden_size), "prediction": state[0, :1]}
    out.mkdir()
    for name, run, inputs, outputs in [
        ("encoder", encode, heard, ["encoder_outputs", "encoded_lengths"]),
        ("decoder", predict, said, ["g", "counted", "next_h", "next_c"]),
        ("joiner", join, joined, ["outputs"]),
    ]:
        with warnings.catch_warnings(action="ignore"), mock.patch(_MASKING, return_value=None):
            torch.onnx.export(
                _Graph(model, run).eval(),
                tuple(inputs.values()),
                out / f"{name}.onnx",
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={"audio_features": [1 + is_tdt]},
                dynamo=False,
            )
    (out / "genai_config.json").write_text(json.dumps({"model": _described(c, is_tdt)}))
    _save_pieces(source, out)
    return out


def _described(c, is_tdt):
    encoder = c.encoder_config
    model = {
        "vocab_size": BLANK + 1,
        "blank_id": BLANK,
        "max_symbols_per_step": c.max_symbols_per_step,
        "num_mels": encoder.num_mel_bins,
        "subsampling_factor": 8,
        **{"sample_rate": 16_000, "fft_size": 512, "hop_length": 160, "win_length": 400},
        **{"preemph": 0.97, "log_eps": 2**-24},
        "encoder": {
            "filename": "encoder.onnx",
            "hidden_size": encoder.hidden_size,
            "num_hidden_layers": encoder.num_hidden_layers,
        },
        "decoder": {
            "filename": "decoder.onnx",
            "hidden_size": c.decoder_hidden_size,
            "num_hidden_layers": c.num_decoder_layers,
            "inputs": {"targets": "targets", "targets_length": "count"}
            | {"lstm_hidden_state": "h", "lstm_cell_state": "c"},
            "outputs": {"outputs": "g", "outputs_length": "counted"}
            | {"lstm_hidden_state": "next_h", "lstm_cell_state": "next_c"},
        },
        "joiner": {
            "filename": "joiner.onnx",
            "inputs": {"encoder_outputs": "frame", "decoder_outputs": "prediction"},
        },
    }
    if is_tdt:
        return model | {
            **{"type": "parakeet_tdt", "context_length": 4096, "eos_token_id": BLANK},
            **{"tdt_durations": list(c.durations), "norm_eps": 1e-5, "chunk_samples": 96_000},
            **{"left_context_samples": 160_000, "right_context_samples": 32_000},
            "speech": {"config_filename": "audio_processor_config.json"},
        }
    return model | {
        "type": "nemotron_speech",
        "left_context": encoder.sliding_window - 1,
        "conv_context": encoder.conv_kernel_size - 1,
        "chunk_samples": 1280 * (encoder.default_num_lookahead_tokens + 1),
        "pre_encode_cache_size": 9,
    }


def _save_pieces(source, out):
    """With no decoder and with a stray key, as Olive's recipes for Nemotron write it."""
    ids = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    pieces = [[piece, -1.0] for piece in [*sorted(ids, key=ids.get), "<blank>"]]
    content = {"version": "1.0", "added_tokens": [], "decoder": None}
    content["model"] = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    content["pretokenizer"] = {"pretokenizers": [{"type": "Metaspace", "add_prefix_space": False}]}
    (out / "tokenizer.json").write_text(json.dumps(content))
    settings = {"tokenizer_class": "T5Tokenizer", "unk_token": "<unk>"}
    (out / "tokenizer_config.json").write_text(json.dumps(settings))


def pack_matrices(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, accuracy_level=1)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def fuse_attention(graph):
    """As ONNX Runtime's optimizer does to NeMo's: the first bias of the queries moves into it."""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def before(name, op):
        return makers[name] if makers[name].op_type == op else before(makers[name].input[0], op)

    shares = {name for node in graph.node if node.op_type == "Softmax" for name in node.output}
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in shares:
            shares.update(node.output)
        elif node.op_type == "MatMul" and node.input[0] in shares:
            scores = before(node.input[0], "Add")
            q, k = before(scores.input[0], "MatMul").input
            q, bias = before(q, "Add").input
            biases = np.pad(stored[bias].ravel(), (0, 2 * stored[bias].size))
            graph.initializer.append(numpy_helper.from_array(biases, name := f"{bias}, 0, 0"))
            inputs = [q, k, node.input[1], name, "", scores.input[1]]
            node.CopyFrom(helper.make_node("MultiHeadAttention", inputs, node.output))


def genai_tokens(folder, sound, prompt=""):
    """What onnxruntime-genai itself makes of a Parakeet or a Whisper."""
    import onnxruntime_genai as genai

    model, audios = genai.Model(str(folder)), genai.Audios.open_bytes(recorded(sound))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    processor = model.create_multimodal_processor()
    generator.set_inputs(processor([prompt] if prompt else "", audios=audios))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()
