"""The model families. To add one, write its file and list it here."""

from jaxinfer.errors import ModelError
from jaxinfer.models import (
    bart,
    dflash,
    gemma3,
    gemma4,
    gemma4_audio,
    gemma4_vision,
    glm5_next,
    gpt2,
    lfm2,
    llama,
    mistral,
    parakeet,
    phi3,
    phi4_audio,
    phi4_multimodal,
    phi4_vision,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen4_exp,
    qwen_vision,
    qwen_vl,
    whisper,
)
from jaxinfer.models.family import Family, LanguageModel, Task

_ALL = [m.FAMILY for m in [llama, mistral, phi3, phi4_multimodal, qwen2, qwen3, qwen3_moe, qwen3_5]]
_ALL += [qwen3_5.EXPERT_FAMILY, qwen4_exp.FAMILY, qwen_vl.QWEN2_5, qwen_vl.QWEN3]
_ALL += [gemma3.FAMILY, gemma4.FAMILY, glm5_next.FAMILY, lfm2.FAMILY, gpt2.FAMILY]
_ALL += [bart.FAMILY, bart.MARIAN, whisper.FAMILY, *parakeet.FAMILIES]
FAMILIES = {family.name: family for family in _ALL}
_TOWERS = [m.KIND for m in (gemma4_vision, gemma4_audio, phi4_vision, phi4_audio)]
TOWERS = {kind.name: kind for kind in [*qwen_vision.KINDS, *_TOWERS]}


def find_family(name: object) -> Family:
    for family in [*_ALL, dflash.FAMILY]:
        if name in (family.name, *family.aliases):
            return family
    raise ModelError(
        f"the architecture {name!r} is not supported; jaxinfer runs {', '.join(FAMILIES)}"
    )


__all__ = ["FAMILIES", "TOWERS", "Family", "LanguageModel", "Task", "find_family"]
