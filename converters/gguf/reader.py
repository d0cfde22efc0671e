"""A GGUF file as a bundle."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle
from jaxinfer.converters.gguf.blocks import is_reencoded, read_tensor, weight_of
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.gguf.splits import model_name, read_whole_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.converters.matching import match_weights
from jaxinfer.converters.weights import bundle_of
from jaxinfer.errors import ModelError
from jaxinfer.models import find_family

log = logging.getLogger(__name__)

# Tensors that hold a field of `rope_parameters`.
_ROPE_TABLES = {
    "rope_freqs.weight": "factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}


def read_gguf(path: Path) -> Bundle:
    header = read_whole_header(path)
    family = find_family(header.get("general.architecture", str))
    config = family.configure(_as_config_json(header, family.name))
    stored = {name: tensor for name, tensor in header.tensors.items() if name not in _ROPE_TABLES}
    found = {name: weight_of(tensor) for name, tensor in stored.items()}
    weights = match_weights(path, family, config, found, family.gguf_names)
    for name, weight in weights.items():
        if family.gguf_pairs_neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
            order = np.arange(weight.shape[0]).reshape(-1, config["head_dim"] // 2, 2)
            weights[name] = weight.rows(order.swapaxes(1, 2).ravel())
    if kinds := Counter(tensor.type.name for tensor in stored.values() if is_reencoded(tensor)):
        log.warning(
            "%s has tensors that no kernel reads (%s). They are re-encoded at 8 bits, which "
            "takes more memory and rounds them slightly.",
            path.name,
            ", ".join(f"{count} of {kind}" for kind, count in kinds.items()),
        )
    return bundle_of(model_name(path), family, config, weights, read_vocabulary(header))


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
    tables = {
        field: read_tensor(header.tensors[name]).decode().tolist()
        for name, field in _ROPE_TABLES.items()
        if name in header.tensors
    }
    if tables:
        if rope["rope_type"] not in ("default", "longrope"):
            raise ModelError(f"{header.path} scales RoPE in two ways, which is not supported")
        rope |= tables | {"rope_type": "tabulated" if "factors" in tables else "longrope"}
        rope["attention_factor"] = get("rope.scaling.attn_factor", float, 1.0)
    inner = get("feed_forward_length", int)
    epsilon = get("attention.layer_norm_epsilon", float, None)
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "n_inner": inner,
        "num_hidden_layers": get("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", int),
        "rms_norm_eps": epsilon or get("attention.layer_norm_rms_epsilon", float),
        "layer_norm_epsilon": epsilon,
        "sliding_window": get("attention.sliding_window", int, None),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }
