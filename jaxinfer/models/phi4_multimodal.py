"""Phi-4-multimodal: Phi-4-mini, with an adapter for its vision tower and one for its audio one."""

from dataclasses import replace

from jaxinfer.models import phi3
from jaxinfer.models.family import Family

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
# From the names in Microsoft's own files to those of transformers.
_RENAMED = {
    r"\.base_layer\.": ".",
    r"(feed_forward_\w+)\.net\.0\.linear": r"\1.gate_up_proj",
    r"(feed_forward_\w+)\.net\.2": r"\1.down_proj",
    r"self_attn\.linear_([qkvo])(ut)?": r"self_attn.\1_proj",
    r"img_projection\.0": "img_projection_up",
    r"img_projection\.2": "img_projection_down",
    "glb_GN": "global_img_feature_extensor",
    "sub_GN": "sub_img_feature_extensor",
    r"audio_projection\.vision": "audio_projection.vision_speech",
    r"audio_projection\.(\w+)\.0": r"up_proj_for_\1",
    r"audio_projection\.(\w+)\.2": r"down_proj_for_\1",
}

FAMILY: Family = replace(
    phi3.FAMILY,
    name="phi4_multimodal",
    read_config=lambda config: phi3.read_config(_DEFAULTS | config),
    safetensors_names=phi3.FAMILY.safetensors_names.extended(
        {}, renamed=_RENAMED, unused=r"\.lora_[AB]\.(vision|speech)\."
    ),
    gguf_names=None,
    aliases=("phi4mm",),
    tower="phi4 vision",
    audio_tower="phi4 audio",
    adapters={"vision": "vision", "audio": "speech"},
)
