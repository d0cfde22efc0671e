"""A LoRA adapter that PEFT saved, for the linear maps of a loaded model."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import jax.numpy as jnp
import msgspec
import numpy as np

from jaxinfer.checkpoint import ModelInfo
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import text_name, their_names
from jaxinfer.converters.safetensors.companions import FLOAT_TYPES
from jaxinfer.converters.safetensors.shards import Stored, list_tensors
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.layers.low_rank import HALVES, LowRank, adaptable
from jaxinfer.models import find_family

# Each makes an adapter more than a low-rank sum.
_UNSUPPORTED = """
    use_dora use_qalora use_bdlora lora_bias layer_replication target_parameters
    alora_invocation_tokens arrow_config
"""
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_BESIDE_THE_TEXT_MODEL = re.compile(
    r"\b(visual|(vision|audio)_tower|embed_(vision|audio|tokens_extend)|multi_modal_projector|mtp)\."
)
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")

_Pairs = dict[str, dict[str, Stored]]  # by their name of a module, its A and B


class _Config(msgspec.Struct):
    lora_alpha: Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)] = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def highest_rank(folder: Path) -> int:
    return max(halves["A"].shape[0] for halves in _open(folder)[1].values())


def read_adapter(folder: Path, info: ModelInfo) -> dict[str, LowRank]:
    """By the names of our modules, with the scale folded in."""
    return _fitted(folder, *_open(folder), info)


def read_own_adapter(
    folder: Path, name: str, shards: Mapping[str, Stored], config_json: Any, info: ModelInfo
) -> dict[str, LowRank] | None:
    """One that comes with a model: among its own tensors, or else in a folder beside them."""
    ending, beside = f".{name}.weight", folder / f"{name}-lora"
    own = {n.replace(ending, ".weight"): x for n, x in shards.items() if n.endswith(ending)}
    if not (own := {n: x for n, x in own.items() if _TENSOR.fullmatch(n)}):
        return read_adapter(beside, info) if beside.exists() else None
    stated = config_json.get(f"{name}_lora")
    if not (isinstance(stated, dict) and isinstance(stated.get("lora_alpha"), int | float)):
        raise ModelError(f"{folder}: config.json lacks {name}_lora.lora_alpha")
    return _fitted(folder, _Config(stated["lora_alpha"]), _paired(folder, own), info)


def _fitted(folder: Path, config: _Config, stored: _Pairs, info: ModelInfo) -> dict[str, LowRank]:
    model = (family := find_family(info.family)).build(info.config)
    names, linears = family.safetensors_names, adaptable(model)
    stacks, adapter = their_names(model, names), dict[str, LowRank]()
    for theirs, halves in stored.items():
        name = f"{text_name(theirs)}.weight"
        if family.spare and re.search(family.spare(info.config), name):
            continue
        ours = [
            n.removesuffix(".weight") for n in stacks.get(name, stacks.get(names.prefix + name, []))
        ]
        if not ours or not all(module in linears for module in ours):
            raise ModelError(
                f"{folder} adapts {theirs}, which is no linear map of this model's layers"
            )
        down, up = (halves[half].read().astype(np.float32) for half in "AB")
        rows, columns = [linears[module].outputs[1] for module in ours], linears[ours[0]].inputs[1]
        if (len(up), down.shape[1]) != (sum(rows), columns):
            raise ModelError(
                f"{folder} is for another model: it takes {theirs} to be "
                f"{(len(up), down.shape[1])}, not {(sum(rows), columns)}"
            )
        try:
            up = up.T * np.float32(config.scale(theirs, len(down)))
        except re.error as error:
            raise ModelError(f"{folder}: alpha_pattern is not valid: {error}") from None
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{folder}: the weights for {theirs} are not finite")
        parts = np.hsplit(up, np.cumsum(rows)[:-1])
        adapter |= {module: (down, part) for module, part in zip(ours, parts, strict=True)}
    return adapter


def as_weights(adapter: Mapping[str, LowRank]) -> dict[str, Weight]:
    """For a checkpoint. `bank.own_adapter` reads them back."""

    def narrowed(values: Any) -> Weight:
        short = values.astype(jnp.bfloat16)
        return Weight.of(np.ascontiguousarray(short if (short == values).all() else values))

    pairs = ((name, zip(HALVES, halves, strict=True)) for name, halves in adapter.items())
    return {f"{name}.{half}": narrowed(values) for name, both in pairs for half, values in both}


def _open(folder: Path) -> tuple[_Config, _Pairs]:
    if not (folder / "adapter_config.json").is_file():
        raise ModelError(f"{folder} is no PEFT adapter's folder: it lacks adapter_config.json")
    config, weights = _read_config(folder), folder / "adapter_model.safetensors"
    return config, _paired(folder, list_tensors(weights if weights.exists() else folder))


def _paired(folder: Path, tensors: Mapping[str, Stored]) -> _Pairs:
    stored: _Pairs = {}
    for name, tensor in tensors.items():
        if _BESIDE_THE_TEXT_MODEL.search(name):
            continue
        if not (match := _TENSOR.fullmatch(name)) or tensor.type not in FLOAT_TYPES:
            raise ModelError(f"{folder} has {name}, and only LoRA on linear maps is supported")
        stored.setdefault(match[1], {})[match[2]] = tensor
    for module, halves in stored.items():
        down, up = (halves[half].shape if half in halves else () for half in "AB")
        if len(down) != 2 or up[1:] != down[:1] or not down[0]:
            raise ModelError(f"{folder}: lora_A and lora_B of {module} do not make a matrix")
    if not stored:
        raise ModelError(f"{folder} adapts nothing in the text model")
    return stored


def _read_config(folder: Path) -> _Config:
    fields: dict[str, Any] = read_json(path := folder / "adapter_config.json")
    if str(kind := fields.get("peft_type", "LORA")).upper() != "LORA":
        raise ModelError(f"{path}: peft_type {kind!r} is not supported, only LORA")
    if key := next(filter(fields.get, _UNSUPPORTED.split()), None):
        raise ModelError(f"{path}: {key} is not supported")
    if str(start := fields.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise ModelError(f"{path}: {start} changes the base weights. Save it as a plain LoRA")
    try:
        return msgspec.convert(fields, _Config)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path} is not valid: {error}") from None
