"""Whether a `quantization_config` declares FP8 inputs for a module that has FP8 weights."""

import re
from typing import Any

from jaxinfer.errors import ModelError
from jaxinfer.models.tower import table

# ModelOpt's algorithms with FP8 weights. The last is for weights alone.
_MODELOPT = {"FP8": True, "FP8_PER_CHANNEL_PER_TOKEN": True, "FP8_PB_WO": False}


def declares_fp8_inputs(config: dict[str, Any], module: str) -> bool:
    """Targets may name a module otherwise than its file does, so they count only in a conflict."""
    if config.get("quant_method") == "fp8":
        return str(config.get("activation_scheme", "dynamic")).lower() in ("dynamic", "static")
    targets = _modelopt_targets(config) or _group_targets(config)
    if len(set(targets.values())) < 2:
        return any(targets.values())
    return targets.get(_most_specific(targets, module), False)


def _modelopt_targets(config: dict[str, Any]) -> dict[str, bool]:
    layers = table(config, "quantized_layers") or {"Linear": config}
    algorithms = {name: str(table(layers, name).get("quant_algo")) for name in layers}
    return {name: _MODELOPT[its] for name, its in algorithms.items() if its in _MODELOPT}


def _group_targets(config: dict[str, Any]) -> dict[str, bool]:
    """Of compressed-tensors. A group may be a preset's name and a list of its targets."""
    targets: dict[str, bool] = {}
    groups = table(config, "config_groups")
    for name, group in groups.items():
        if isinstance(group, list) and name.upper().startswith("FP8"):
            targets |= dict.fromkeys(map(str, group), True)
        elif _is_fp8(table(groups, name), "weights") and isinstance(group.get("targets"), list):
            rounds = _is_fp8(group, "input_activations")
            targets |= dict.fromkeys(map(str, group["targets"]), rounds)
    return targets


def _most_specific(targets: dict[str, bool], module: str) -> str:
    """Its name, then a pattern, then its class. ModelOpt names all of a layer's experts at once."""
    for name in (module, module.partition(".experts.")[0] + ".experts"):
        if name in targets:
            return name
    for target in sorted(target for target in targets if target.startswith("re:")):
        try:
            if re.match(target.removeprefix("re:"), module):
                return target
        except re.error as error:
            raise ModelError(f"quantization_config has a faulty target {target}: {error}") from None
    return "Linear"


def _is_fp8(group: dict[str, Any], part: str) -> bool:
    stated = table(group, part)
    return stated.get("type") == "float" and stated.get("num_bits", 8) == 8
