"""The towers of Gemma 4, and what its unified models have in their place."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinfer.converters.gguf.architectures import sees_pictures_whole
from jaxinfer.converters.gguf.projectors.file import Found, Projector
from jaxinfer.converters.weights import Weight
from jaxinfer.models.names import Change, Names
from jaxinfer.models.tower import Fields

_TOKENS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
_TOKENS |= {
    "boa_token_id": "<|audio>",
    "audio_token_id": "<|audio|>",
    "eoa_token_index": "<audio|>",
}
_PATCHES, _POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
_POOLED = 3  # patches along a token's side


def _clipped(modules: Mapping[str, str]) -> dict[str, str]:
    """Each has its limits beside its matrix."""
    return {ours + part: theirs for ours, theirs in modules.items() for part in ("", ".linear")}


_VISION = (
    Names(
        {
            "input_proj": "v.patch_embd",
            "positions": "v.position_embd",
            "embedding_projection": "mm.input_projection",
        },
    )
    .extended({f"std_{x}": f"v.std_{x}" for x in ("bias", "scale")})
    .in_layers(
        "v.blk.{}.",
        {"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"}
        | {"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"}
        | {f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"}
        | _clipped({f"self_attn.{x[0]}_proj": f"attn_{x}" for x in ("q", "k", "v", "out")})
        | _clipped({f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}),
    )
)
_FEEDS = {
    "pre_layer_norm": "norm",
    "post_layer_norm": "post_norm",
    "ffw_layer_1": "up",
    "ffw_layer_2": "down",
}
_AUDIO = Names(
    {f"layer{n}.conv": f"a.conv1d.{n}" for n in (0, 1)}
    | {f"layer{n}.scale": f"a.conv1d.{n}.norm.weight" for n in (0, 1)}
    | {"input_proj_linear": "a.input_projection", "output_proj": "a.pre_encode.out"}
    | {"embedding_projection": "mm.a.input_projection"},
    values={"per_dim_scale": Change(lambda x: np.log(np.expm1(x)), lambda x: np.logaddexp(x, 0))},
).in_layers(
    "a.blk.{}.",
    {"norm_pre_attn": "attn_pre_norm", "norm_post_attn": "attn_post_norm", "norm_out": "ln2"}
    | {"self_attn.per_dim_scale": "per_dim_scale.weight", "self_attn.relative_k_proj": "attn_k_rel"}
    | {"lconv1d.pre_layer_norm": "conv_norm", "lconv1d.conv_norm": "norm_conv"}
    | {"lconv1d.depthwise_conv1d": "conv_dw"}
    | _clipped({f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"} | {"self_attn.post": "attn_out"})
    | _clipped({"lconv1d.linear_start": "conv_pw1", "lconv1d.linear_end": "conv_pw2"})
    | _clipped({f"feed_forward1.{ours}": f"ffn_{theirs}" for ours, theirs in _FEEDS.items()})
    | _clipped({f"feed_forward2.{ours}": f"ffn_{theirs}_1" for ours, theirs in _FEEDS.items()}),
)
_PIXELS = Names(
    {"patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2", "pos_norm": "v.patch_norm.3"}
    | {"patch_dense": "v.patch_embd", "positions": "v.position_embd"}
    | {"embedding_projection": "mm.input_projection"}
)


def read_vision(file: Projector) -> Found:
    fields, weights = _fields(file), file.weights()
    head_dim = file.shape("v.blk.0.attn_q_norm.weight")[0]
    fields |= {
        "intermediate_size": file.shape("v.blk.0.ffn_up.weight")[0],
        "head_dim": head_dim,
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "position_embedding_size": math.prod(file.shape(_POSITIONS)[:-1]) // 2,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in weights,
        "standardize": "v.std_bias" in weights,
    }
    weights[_PATCHES] = _by_pixel(weights[_PATCHES], file.shape(_PATCHES)[0])
    return Found(fields, weights, _VISION)


def read_pixels(file: Projector) -> Found:
    fields, weights, (*places, width) = _fields(file), file.weights(), file.shape(_POSITIONS)
    fields |= {"mm_embed_dim": width, "mm_posemb_size": (count := math.prod(places) // 2)}
    weights[_POSITIONS] = weights[_POSITIONS].rows(np.arange(2 * count).reshape(2, -1).T.ravel())
    weights[_PATCHES] = _by_pixel(weights[_PATCHES], file.shape(_PATCHES)[0])
    for name in {"v.patch_norm.1.weight", "v.patch_norm.1.bias"} & weights.keys():
        weights[name] = _by_pixel(weights[name], 1)
    return Found(fields, weights, _PIXELS)


def read_audio(file: Projector) -> Found:
    fields, weights = _fields(file), file.weights()
    fields |= {
        "subsampling_conv_channels": [file.shape(f"a.conv1d.{n}.weight")[0] for n in (0, 1)],
        "conv_kernel_size": file.shape("a.blk.0.conv_dw.weight")[-1],
        "output_proj_dims": file.shape("a.pre_encode.out.weight")[0],
        "use_clipped_linears": "a.blk.0.attn_q.input_min" in weights,
    }
    return Found(fields, weights, _AUDIO)


def read_samples(file: Projector) -> Found:
    fields = _fields(file) | {"audio_embed_dim": file.get("embedding_length", int)}
    return Found(fields, file.weights(), Names({"embedding_projection": "mm.a.input_projection"}))


def _fields(file: Projector) -> Fields:
    tokens = file.model.get("tokenizer.ggml.tokens", list[str], [])
    return (
        file.sizes()
        | {key: tokens.index(its) for key, its in _TOKENS.items() if its in tokens}
        | {
            "pooling_kernel_size": file.get("projector.scale_factor", int, _POOLED),
            "use_bidirectional_attention": "vision" if sees_pictures_whole(file.of_model) else None,
        }
    )


def _by_pixel(weight: Weight, rows: int) -> Weight:
    """The file has a square colour by colour, as a convolution would."""

    def change(values: Any) -> Any:
        return values.reshape(rows, 3, -1).mT.reshape(shape)

    shape = (rows, math.prod(weight.shape) // rows) if weight.shape[1:] else weight.shape
    return weight.mapped(change, shape)
