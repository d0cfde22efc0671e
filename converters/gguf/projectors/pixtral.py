"""The tower of Mistral 3."""

from jaxinfer.converters.gguf.head_order import unpaired
from jaxinfer.converters.gguf.projectors.file import Found, Projector
from jaxinfer.errors import ModelError
from jaxinfer.models.names import Names

_NAMES = Names(
    {"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln", "norm": "mm.input_norm"}
    | {"merger": "mm.patch_merger", "linear_1": "mm.1", "linear_2": "mm.2"}
).in_layers(
    "v.blk.{}.",
    {"attention_norm": "ln1", "ffn_norm": "ln2", "attention.o_proj": "attn_out"}
    | {f"attention.{x}_proj": f"attn_{x}" for x in "qkv"}
    | {f"feed_forward.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
)


def read(file: Projector) -> Found:
    fields, weights = file.sizes(), file.weights()
    weights.pop("v.token_embd.img_break", None)  # a copy of the language model's
    head_dim = fields["hidden_size"] // max(fields["num_attention_heads"], 1)
    for name in (name for name in weights if name.endswith(("attn_q.weight", "attn_k.weight"))):
        if head_dim % 2 or not head_dim or weights[name].shape[0] % head_dim:
            raise ModelError(f"{file.header.path}: {name} is not whole heads")
        weights[name] = unpaired(weights[name], head_dim)
    fields |= {
        "intermediate_size": file.shape("v.blk.0.ffn_up.weight")[0],
        "hidden_act": "silu" if file.header.get("clip.use_silu", bool, False) else "gelu",
        "spatial_merge_size": file.get("spatial_merge_size", int, 1),
        "longest_edge": fields["image_size"],
        "multimodal_projector_bias": "mm.1.bias" in weights,
        "projector_epsilon": file.of_model("attention.layer_norm_rms_epsilon", float),
    }
    return Found(fields, weights, _NAMES)
