"""The model families. To add one, write its file and list it here."""

from jaxinfer.errors import ModelError
from jaxinfer.models import llama, qwen2, qwen3
from jaxinfer.models.family import Family, LanguageModel

FAMILIES = {family.name: family for family in [llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY]}


def find_family(name: object) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(
            f"the architecture {name!r} is not supported; jaxinfer runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]


__all__ = ["FAMILIES", "Family", "LanguageModel", "find_family"]
