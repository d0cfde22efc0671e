"""Matching a file's config and tensors to what a family declares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import declared_weights, modules
from jaxinfer.models import Family, find_family
from jaxinfer.models.family import Names
from jaxinfer.quant import Floats


def family_and_config(config_json: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Also where the sizes are nested in `text_config`."""
    family = find_family(config_json.get("model_type"))
    nested = config_json.get("text_config")
    return family, family.configure(config_json | (nested if isinstance(nested, dict) else {}))


def declared_shapes(family: Family, config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: w.shape for name, w in declared_weights(family.build(config)).items()}


def match_weights(
    path: Path, family: Family, config: Mapping[str, Any], found: Mapping[str, Weight], names: Names
) -> dict[str, Weight]:
    """The file's weights by our names. One left over would change what the model computes."""
    model = family.build(config)
    declared, made = (
        declared_weights(model),
        {name: i for i, (name, _) in enumerate(modules(model))},
    )
    stacks: dict[str, list[str]] = {}
    for name in sorted(declared, key=lambda name: made[name.rpartition(".")[0]]):
        stacks.setdefault(names(name), []).append(name)

    weights: dict[str, Weight] = {}
    for theirs, ours in stacks.items():
        if theirs not in found:
            raise ModelError(f"{path} lacks the tensor {theirs}")
        weight, rows = found[theirs], [declared[name].shape[0] for name in ours]
        if theirs.endswith(names.transposed) and isinstance(weight.info.format, Floats):
            weight = weight.transposed()
        if weight.shape != (shape := (sum(rows), *declared[ours[0]].shape[1:])):
            raise ModelError(
                f"{path}: {theirs} has shape {weight.shape}, but the config implies {shape}"
            )
        weights |= zip(ours, weight.split(rows), strict=True)
    if extra := [name for name in sorted(found.keys() - stacks) if not _is_zero_bias(name, found)]:
        raise ModelError(
            f"{path} has tensors that its architecture does not use, such as {extra[0]}"
        )
    return weights


def _is_zero_bias(name: str, found: Mapping[str, Weight]) -> bool:
    """AutoGPTQ gives one to every matrix."""
    return name.endswith(".bias") and not found[name].read().decode().any()
