"""The model families and towers. To add one, write its file and give it a line in `_MODULES`."""

from importlib import import_module

from jaxinfer.errors import ModelError
from jaxinfer.models.family import Family
from jaxinfer.models.task import Task
from jaxinfer.models.tower import Modality, TowerKind

_MODULES = [
    "llama",
    "mistral",
    "mixtral",
    "ministral3",
    "smollm3",
    "smolvlm",
    "olmo3",
    "granite",
    "nemotron_h",
    "gpt_oss",
    "deepseek_v3",
    "glm4_moe",
    "minimax_m2",
    "phi3",
    "phi4_multimodal",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_next",
    "qwen4_exp",
    "qwen_vl",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "glm5_next",
    "lfm2",
    "gpt2",
    "bart",
    "t5",
    "bert",
    "modernbert",
    "whisper",
    "parakeet",
    "dflash",
    "qwen_vision",
    "siglip",
    "pixtral",
    "gemma4_vision",
    "gemma4_audio",
    "phi4_vision",
    "phi4_audio",
]
_DEFINED = [x for name in _MODULES for x in vars(import_module(f"{__package__}.{name}")).values()]
_ALL = [x for x in _DEFINED if isinstance(x, Family)]

FAMILIES = {family.name: family for family in _ALL if family.task is not Task.DRAFT}
TOWERS = {x.name: x for x in _DEFINED if isinstance(x, TowerKind)}


def find_family(name: object) -> Family:
    for family in _ALL:
        if name in (family.name, *family.aliases):
            return family
    raise ModelError(
        f"the architecture {name!r} is not supported; jaxinfer runs {', '.join(FAMILIES)}"
    )


def with_towers(modality: Modality) -> list[str]:
    return [
        n for n, its in FAMILIES.items() if (its.audio_tower if modality == "audio" else its.tower)
    ]
