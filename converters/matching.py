"""Matching a file's config and tensors to what a family declares."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models import Family, find_family


def family_and_config(config_json: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Also where the sizes are nested in `text_config`."""
    family = find_family(config_json.get("model_type"))
    nested = config_json.get("text_config")
    return family, family.configure(config_json | (nested if isinstance(nested, dict) else {}))


def declared_shapes(family: Family, config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: w.shape for name, w in declared_weights(family.build(config)).items()}


def match_tensors(
    path: Path,
    declared: Mapping[str, tuple[int, ...]],
    found: Mapping[str, tuple[int, ...]],
    their_name: Callable[[str], str],
) -> dict[str, str]:
    """The file's name for each weight. A tensor left over would change what the model computes."""
    names = {name: their_name(name) for name in declared}
    for name, theirs in names.items():
        if theirs not in found:
            raise ModelError(f"{path} lacks the tensor {theirs}")
        if found[theirs] != declared[name]:
            raise ModelError(
                f"{path}: {theirs} has shape {found[theirs]}, "
                f"but the config implies {declared[name]}"
            )
    if extra := sorted(found.keys() - names.values()):
        raise ModelError(
            f"{path} has tensors that its architecture does not use, such as {extra[0]}"
        )
    return names
