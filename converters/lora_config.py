"""PEFT's adapter_config.json.

A key is a field here, or is refused. The others only steer training, or say what the tensors show
anyway, and the tests list them.
"""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxinfer.converters.files import read_json
from jaxinfer.errors import ModelError

# Each makes an adapter more than a low-rank sum.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
# The initializations that leave the base weights as they are.
_PLAIN = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

_Modules = str | list[str] | None  # a pattern for whole names, or their endings


class LoraConfig(msgspec.Struct):
    lora_alpha: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)] = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    target_modules: _Modules = None
    exclude_modules: _Modules = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    def __post_init__(self) -> None:
        patterns = [x for x in (self.target_modules, self.exclude_modules) if isinstance(x, str)]
        for pattern in [*patterns, *self._alphas, *self._layer_numbers]:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r:.200} is no regular expression: {error}") from None

    def scale(self, module: str, rank: int) -> float:
        matching = (alpha for key, alpha in self._alphas.items() if re.fullmatch(key, module))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """PEFT passes over the tensors of any other module."""
        wanted = self.target_modules
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return False
        if not wanted or (isinstance(wanted, str) and wanted.lower() == "all-linear"):
            return True
        is_exact = isinstance(wanted, str) or module in wanted
        return _is_among(module, wanted) and (is_exact or self._transforms_layer(module))

    def _transforms_layer(self, module: str) -> bool:
        if (layers := self.layers_to_transform) is None or layers == []:
            return True
        found = next(filter(None, (re.match(x, module) for x in self._layer_numbers)), None)
        return bool(found and int(found["n"]) in (layers if isinstance(layers, list) else [layers]))

    @property
    def _alphas(self) -> dict[str, float]:
        return {rf"(.*\.)?({key})": alpha for key, alpha in (self.alpha_pattern or {}).items()}

    @property
    def _layer_numbers(self) -> list[str]:
        if not (lists := self.layers_pattern):
            return [r".*?\.[^.]*\.(?P<n>\d+)\."]
        names = [lists] if isinstance(lists, str) else lists
        return [rf"(?:^|.*?\.){name}\.(?P<n>\d+)\." for name in names]


def _is_among(module: str, modules: str | list[str]) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return f".{module}".endswith(tuple(f".{ending}" for ending in modules))


def read_lora_config(path: Path) -> LoraConfig:
    fields: dict[str, Any] = read_json(path)
    if str(kind := fields.get("peft_type", "LORA")).upper() != "LORA":
        raise ModelError(f"{path}: peft_type {kind!r} is not supported, only LORA")
    if key := next(filter(fields.get, UNSUPPORTED), None):
        raise ModelError(f"{path}: {key} is not supported")
    if str(start := fields.get("init_lora_weights")).lower() not in _PLAIN:
        raise ModelError(
            f"{path}: init_lora_weights {start!r:.200} is not supported, as it is not known to "
            "leave the base weights as they are. Save the adapter as a plain LoRA"
        )
    try:
        return msgspec.convert(fields, LoraConfig)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} is not valid: {error}") from None
