"""GGUF twins of transformers folders, written with the `gguf` package and its tensor names."""

import json
import subprocess

import gguf
import numpy as np
from safetensors.torch import load_file
from transformers import GPT2Config

from tests.support import gguf_hybrids
from tests.support.programs import find_program

Type = gguf.GGMLQuantizationType


def save_gguf(folder, path, kind=Type.F32, *, pre="gpt-2", edit=lambda writer: None):
    config = json.loads((folder / "config.json").read_text())
    if (family := config["model_type"]) == "gpt2":
        config |= {common: config[own] for common, own in GPT2Config.attribute_map.items()}
        config["intermediate_size"] = 4 * config["n_embd"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    family = gguf_hybrids.ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, family)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    tensors = load_file(folder / "model.safetensors")
    blocks = config["num_hidden_layers"] + ("mtp.fc.weight" in tensors)
    writer.add_block_count(blocks)
    widened = ((name, tensor.float().numpy()) for name, tensor in tensors.items())
    if family in gguf_hybrids.ARCHITECTURES.values():
        widened = gguf_hybrids.convert(writer, config, dict(widened)).items()
    elif family == "gpt2":
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    else:
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _add_vocabulary(writer, folder, config, pre)

    architecture = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, blocks)
    for name, values in widened:
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if family == "gpt2" and ".c_" in name:
            values = values.T.copy()
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        is_small = values.ndim == 1 or any(x in theirs for x in ("conv1d", ".conv.", "gate_inp"))
        stored = Type.F32 if is_small else kind
        writer.add_tensor(theirs, gguf.quantize(values, stored), raw_dtype=stored)
    edit(writer)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    control = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    spelling = {i: token for token, i in tokenizer["model"]["vocab"].items()} | control
    ids, types = range(config["vocab_size"]), gguf.TokenType
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([spelling.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types(
        [
            types.CONTROL if i in control else types.NORMAL if i in spelling else types.UNUSED
            for i in ids
        ]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])


def llama_tool(name, *arguments, input=b""):
    return subprocess.run(
        [find_program(name), *arguments], input=input, check=True, capture_output=True
    )


def llama_quantize(source, target, kind, *flags):
    llama_tool("llama-quantize", *flags, source, target, kind)
    return target


def split_gguf(source, folder, tensors_each):
    folder.mkdir()
    llama_tool("llama-gguf-split", "--split-max-tensors", str(tensors_each), source, folder / "cut")
    return sorted(folder.iterdir())


def llama_tokenize(path, text):
    """The ids, and the log."""
    flags = ["--ids", "--no-bos", "--no-escape", "--stdin"]
    done = llama_tool("llama-tokenize", "-m", path, *flags, input=text.encode())
    return json.loads(done.stdout), done.stderr.decode(errors="replace")


def llama_cpp_logits(path, text, *, blas=False):
    """The ids that llama.cpp makes of the text, which must be a multiple of 4, and their logits.

    BLAS is faster, but does not round activations as llama.cpp's kernels for packed weights do.
    """
    results = path.with_suffix(".results")
    flags = ["--ctx-size", "512", "--threads", "1", "--fit", "off", "--no-escape"]
    flags += [] if blas else ["--ubatch-size", "20"]  # it takes batches of 32 or more
    llama_tool("llama-results", "-m", path, "--prompt", text, "--output", results, *flags)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    results.unlink()
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)
