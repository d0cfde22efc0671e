"""The model families. To add one, write its file and list it here."""

from jaxinfer.errors import ModelError
from jaxinfer.models import gpt2, llama, mistral, phi3, qwen2, qwen3
from jaxinfer.models.family import Family, LanguageModel

FAMILIES = {m.FAMILY.name: m.FAMILY for m in [llama, mistral, phi3, qwen2, qwen3, gpt2]}


def find_family(name: object) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(
            f"the architecture {name!r} is not supported; jaxinfer runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]


__all__ = ["FAMILIES", "Family", "LanguageModel", "find_family"]
