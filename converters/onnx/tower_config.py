"""What a genai_config.json says of the towers beside a decoder."""

from dataclasses import dataclass
from typing import Any

from jaxinfer.converters.onnx.keys import REQUIRED, Keys
from jaxinfer.models.tower import Modality

_SECTIONS: dict[Modality, tuple[str, str]] = {
    "vision": ("vision", "processor_config.json"),
    "audio": ("speech", "audio_processor_config.json"),
}
_TOKENS = {"vision": ("image", "video", "vision_start"), "audio": ("audio", "boa")}


@dataclass(frozen=True)
class TowerSection:
    files: list[str]
    processor: str  # a file too
    adapter: str | None  # likewise
    fields: dict[str, Any]  # of the tower's config, and the ids of its tokens


def read_tower_sections(model: Keys) -> dict[Modality, TowerSection]:
    return {
        modality: _section(model, modality, model.section(name), processor)
        for modality, (name, processor) in _SECTIONS.items()
        if name in model.left
    }


def _section(model: Keys, modality: Modality, own: Keys, processor: str) -> TowerSection:
    files = []
    for _, stage in own.named("pipeline"):
        files.append(stage.take("filename", str, REQUIRED))
        stage.take("inputs", list[str]), stage.take("outputs", list[str])  # as its graph says
    own.take("inputs", dict[str, str]), own.take("outputs", dict[str, str])
    kinds = {"spatial_merge_size": int, "patch_size": int, "tokens_per_second": float}
    fields = {name: own.take(name, kind) for name, kind in kinds.items()}
    if files:  # a single graph has its windows built in
        usual = 2 * (fields["patch_size"] or 14) * (fields["spatial_merge_size"] or 2)
        fields["window_size"] = own.take("window_size", int) or usual
    fields |= {(key := f"{name}_token_id"): model.take(key, int) for name in _TOKENS[modality]}
    return TowerSection(
        files or [own.take("filename", str, REQUIRED)],
        own.take("config_filename", str, processor),
        own.take("adapter_filename", str),
        {name: value for name, value in fields.items() if value},
    )
