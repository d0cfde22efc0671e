"""A GGUF file as a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle, ModelInfo, TensorInfo
from jaxinfer.converters.gguf.blocks import format_of, read_tensor
from jaxinfer.converters.gguf.header import Header, read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.converters.matching import declared_shapes, match_tensors
from jaxinfer.errors import ModelError
from jaxinfer.models import find_family
from jaxinfer.quant import Tensor

_ROPE_FACTORS = "rope_freqs.weight"


def read_gguf(path: Path) -> Bundle:
    header = read_header(path)
    if header.get("split.count", int, 1) > 1:
        raise ModelError(f"{path} is one part of a split GGUF: merge it with llama-gguf-split")
    family = find_family(header.get("general.architecture", str))
    config = family.configure(_as_config_json(header, family.name))
    shapes = declared_shapes(family, config)
    found = {name: t.shape for name, t in header.tensors.items() if name != _ROPE_FACTORS}
    names = match_tensors(path, shapes, found, family.gguf_names)
    tensors = {n: TensorInfo(format_of(header.tensors[names[n]]), shapes[n]) for n in names}

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for name, theirs in names.items():
            tensor = read_tensor(header.tensors[theirs])
            if family.gguf_pairs_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
                order = np.arange(tensor.shape[0]).reshape(-1, config["head_dim"] // 2, 2)
                tensor = tensor.take_rows(order.swapaxes(1, 2).ravel())
            yield name, tensor

    text = read_vocabulary(header)
    info = ModelInfo(
        path.stem, family.name, config, text.generation, text.bos_token_id, text.special_tokens
    )
    return Bundle(info, tensors, read_tensors, text.tokenizer_json, text.chat_template)


def _as_config_json(header: Header, architecture: str) -> dict[str, Any]:
    def get(key: str, kind: type, *default: Any) -> Any:
        return header.get(f"{architecture}.{key}", kind, *default)

    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.path} lacks the tensor token_embd.weight")
    hidden, heads = get("embedding_length", int), get("attention.head_count", int)
    head_dim = get("attention.key_length", int, hidden // max(heads, 1))
    rope = {
        "rope_type": get("rope.scaling.type", str, "linear"),
        "rope_theta": get("rope.freq_base", float, 10_000.0),
        "factor": get("rope.scaling.factor", float, get("rope.scale_linear", float, 0)) or 1.0,
        "original_max_position_embeddings": get("rope.scaling.original_context_length", int, None),
        "beta_fast": get("rope.scaling.yarn_beta_fast", float, None),
        "beta_slow": get("rope.scaling.yarn_beta_slow", float, None),
        "attention_factor": get("rope.scaling.yarn_attn_factor", float, None),
        "partial_rotary_factor": get("rope.dimension_count", int, head_dim) / max(head_dim, 1),
    }
    if rope["rope_type"] == "none" or rope["factor"] == 1:
        rope["rope_type"] = "default"
    if _ROPE_FACTORS in header.tensors:
        if rope["rope_type"] != "default":
            raise ModelError(f"{header.path} scales RoPE in two ways, which is not supported")
        factors = read_tensor(header.tensors[_ROPE_FACTORS]).decode()
        rope |= {"rope_type": "tabulated", "factors": factors.tolist()}
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": get("feed_forward_length", int),
        "num_hidden_layers": get("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", int),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }
