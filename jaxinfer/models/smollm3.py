"""SmolLM3: Llama, with no positions in every fourth layer."""

from typing import Any

from jaxinfer.layers.rope import Rope
from jaxinfer.models import llama
from jaxinfer.models.config_json import layer_windows
from jaxinfer.models.decoder import Decoder, DecoderConfig
from jaxinfer.models.family import Family


class SmolLM3Config(DecoderConfig, frozen=True, kw_only=True):
    rotates: tuple[bool, ...]  # for each layer

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rotates) != len(self.windows):
            raise ValueError("no_rope_layers must have a number for each layer")


class SmolLM3(Decoder):
    config: SmolLM3Config

    def rope_of(self, layer: int) -> Rope | None:
        return self.config.rope if self.config.rotates[layer] else None


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4}
    fields = llama.read_config(usual | {"max_position_embeddings": 32768} | config)
    layers, every = len(fields["windows"]), config.get("no_rope_layer_interval", 4)
    rotates = (config.get("no_rope_layers") or [(n + 1) % every for n in range(layers)])[:layers]
    slides = [config.get("use_sliding_window") and not its for its in rotates]
    kinds = ["sliding_attention" if its else "full_attention" for its in slides]
    config = config | {"layer_types": config.get("layer_types") or kinds}
    windows = layer_windows(config, config.get("sliding_window"))
    return fields | {"rotates": list(map(bool, rotates)), "windows": windows}


FAMILY: Family = Family(
    "smollm3",
    SmolLM3Config,
    SmolLM3,
    read_config,
    llama.SAFETENSORS_NAMES,
    llama.GGUF_NAMES,
    gguf_pairs_neighbours=True,
)
