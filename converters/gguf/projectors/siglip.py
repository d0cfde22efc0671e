"""The towers of SmolVLM and Gemma 3."""

import re

from jaxinfer.converters.gguf.keys import require_neutral
from jaxinfer.converters.gguf.projectors.file import Found, Projector
from jaxinfer.models.names import Names

_NAMES = Names(
    {
        "patch_embedding": "v.patch_embd",
        "position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
    }
).in_layers(
    "v.blk.{}.",
    {"norm1": "ln1", "norm2": "ln2", "attn.o_proj": "attn_out"}
    | {f"attn.{x}_proj": f"attn_{x}" for x in "qkv"}
    | {f"mlp.{x}_proj": f"ffn_{x}" for x in ("up", "down")},
)
_OTHER = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}


def read_smol(file: Projector) -> Found:
    fields, weights, _ = _read(file, 2)
    fields |= {
        "longest_edge": file.get("preproc_image_size", int, fields["image_size"]),
        "resample": 1,
    }
    return Found(fields, weights, _NAMES.extended({"projection": "mm.model.fc"}))


def read_gemma(file: Projector) -> Found:
    names = {"norm": "mm.soft_emb_norm", "projection": "mm.input_projection"}
    return _read(file, 4)._replace(
        names=_NAMES.extended(names, transposed=("input_projection.weight",))
    )


def _read(file: Projector, merge_size: int) -> Found:
    require_neutral(file.header, "clip.use_silu", [False], "another activation in the tower")
    fields, weights = file.sizes(), file.weights()
    up = file.shape("v.blk.0.ffn_up.weight")
    if up[-1] != fields["hidden_size"]:  # the first files have these two the wrong way round
        weights = {
            re.sub("ffn_(up|down)", lambda x: _OTHER[x[0]], n): its for n, its in weights.items()
        }
    fields |= {
        "intermediate_size": up[0] if up[-1] == fields["hidden_size"] else up[-1],
        "merge_size": file.get("projector.scale_factor", int, merge_size),
    }
    return Found(fields, weights, _NAMES)
