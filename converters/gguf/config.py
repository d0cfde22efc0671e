"""A GGUF's metadata, as a config.json would give it."""

import math
from typing import Any

from jaxinfer.converters.gguf.architectures import ARCHITECTURES, VARY_BY_LAYER
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.gguf.rope import Config, read_rope
from jaxinfer.errors import ModelError


def read_config(header: Header, architecture: str) -> Config:
    def get(key: str, kind: Any, *default: Any) -> Any:
        return header.get(f"{architecture}.{key}", kind, *default)

    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{header.path} lacks the tensor token_embd.weight")
    hidden, heads = get("embedding_length", int), get("attention.head_count", int)
    head_dim = get("attention.key_length", int, hidden // max(heads, 1))
    varies = architecture in VARY_BY_LAYER
    size = int | list[int] if varies else int
    inner = get("feed_forward_length", size, None) or get("expert_feed_forward_length", int, 0)
    epsilon = get("attention.layer_norm_epsilon", float, None)
    kv_heads = get("attention.head_count_kv", size, heads)
    kinds = header.tensors.get("token_types.weight")
    config = {
        "model_type": architecture,
        "tensor_names": list(header.tensors),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "n_inner": inner,
        "num_hidden_layers": get("block_count", int) - get("nextn_predict_layers", int, 0),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": get("context_length", int),
        "rms_norm_eps": epsilon or get("attention.layer_norm_rms_epsilon", float),
        "layer_norm_epsilon": epsilon,
        "sliding_window": get("attention.sliding_window", int, None),
        "rope_parameters": read_rope(header, get, head_dim),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(
            name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in header.tensors
        ),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in header.tensors),
        "type_vocab_size": math.prod(kinds.shape) // hidden if kinds and hidden else 0,
    }
    for more in ARCHITECTURES.get(architecture, ()):
        config |= more(get, config)
    return config
