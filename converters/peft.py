"""A LoRA adapter that PEFT saved, for the linear maps of a loaded model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.bundle import ModelInfo
from jaxinfer.converters.lora_config import LoraConfig, read_lora_config
from jaxinfer.converters.matching import text_name, their_names
from jaxinfer.converters.safetensors.companions import FLOAT_TYPES
from jaxinfer.converters.safetensors.shards import Stored, list_tensors
from jaxinfer.converters.watching import is_there, unchanging
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.layers.lora import HALVES, LoRAWeights, adaptable
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import table
from jaxinfer.quant.arrays import numpy_for

_TOWERS = {
    "vision": re.compile(
        r"\b(visual|vision_tower|embed_vision|image_embed|multi_modal_projector)\."
    ),
    "audio": re.compile(r"\b(audio_tower|embed_audio|audio_embed)\."),
}
# Those of multi-token prediction only draft, and these two variants' own serve only in training.
_HARMLESS = re.compile(r"\b(mtp\.|lora_velora_|lora_monteclora_sampler)")
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")

_Pairs = dict[str, dict[str, Stored]]  # by their name of a module, its A and B


class Lora(NamedTuple):
    weights: dict[str, LoRAWeights]  # by the names of our modules, with the scale folded in
    towers: dict[str, str]  # by modality, a tensor that changes that tower, and is not applied
    config: LoraConfig | None = None

    def check_rank(self, source: Path, most: int) -> None:
        if (rank := max((len(down) for down, _ in self.weights.values()), default=0)) > most:
            raise ModelError(f"{source} has rank {rank}, but engine.max_adapter_rank is {most}")


@unchanging()
def highest_rank(folder: Path) -> int:
    return max(halves["A"].shape[0] for halves in _paired(folder, _open(folder)[1]).values())


@unchanging()
def read_adapter(folder: Path, info: ModelInfo) -> Lora:
    return _read(folder, *_open(folder), info)


def adapter_from(
    source: Path, config: LoraConfig, tensors: Mapping[str, Stored], info: ModelInfo
) -> Lora:
    used = {name: tensor for name, tensor in tensors.items() if not _HARMLESS.search(name)}
    return _read(source, config, used, info)


def read_own_adapter(
    folder: Path, name: str, shards: Mapping[str, Stored], config_json: Any, info: ModelInfo
) -> dict[str, LoRAWeights]:
    """One that comes with a model: among its own tensors, or else in a folder beside them."""
    ending, beside, key = f".{name}.weight", folder / f"{name}-lora", f"{name}_lora"
    own = {n.replace(ending, ".weight"): x for n, x in shards.items() if n.endswith(ending)}
    if own := {n: x for n, x in own.items() if _TENSOR.fullmatch(n)}:
        if not isinstance(alpha := table(config_json, key).get("lora_alpha"), int | float):
            raise ModelError(f"{folder}: config.json lacks {key}.lora_alpha")
        adapter = _read(folder, LoraConfig(alpha), own, info)
    elif is_there(beside / "adapter_config.json") or beside.exists():
        adapter = read_adapter(beside, info)
    elif key in config_json and not config_json[key]:
        return {}
    else:
        raise ModelError(
            f"{folder} lacks its {name} adapter, in {beside.name} or among its tensors. "
            f'If that was merged into the weights, put "{key}": null in config.json'
        )
    if tensor := next(iter(adapter.towers.values()), None):
        raise ModelError(f"the {name} adapter changes a tower, as in {tensor}")
    return adapter.weights


def _read(folder: Path, config: LoraConfig, tensors: Mapping[str, Stored], info: ModelInfo) -> Lora:
    towers = {
        modality: name
        for modality, pattern in _TOWERS.items()
        if (name := _changing({n: x for n, x in tensors.items() if pattern.search(n)}))
    }
    return Lora(_fitted(folder, config, _paired(folder, tensors), info), towers, config)


def _changing(tensors: Mapping[str, Stored]) -> str | None:
    """One that has an effect. Training on text alone leaves a half of each of a tower's at zero."""
    halves: dict[str, list[Stored]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name)):
            return name
        halves.setdefault(match[1], []).append(tensor)
    return next((name for name, its in halves.items() if all(x.read().any() for x in its)), None)


def _fitted(
    folder: Path, config: LoraConfig, stored: _Pairs, info: ModelInfo
) -> dict[str, LoRAWeights]:
    model = (family := find_family(info.family)).build(info.config)
    names, linears = family.safetensors_names, adaptable(model)
    stacks, adapter = their_names(model, names), dict[str, LoRAWeights]()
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
        up = up.T * np.float32(config.scale(theirs, len(down)))
        xp = numpy_for(up)
        if not (xp.isfinite(down).all() and xp.isfinite(up).all()):
            raise ModelError(f"{folder}: the weights for {theirs} are not finite")
        parts = xp.hsplit(up, np.cumsum(rows)[:-1])
        adapter |= {module: (down, part) for module, part in zip(ours, parts, strict=True)}
    return adapter


def as_weights(adapter: Mapping[str, LoRAWeights]) -> dict[str, Weight]:
    """For a checkpoint. `lora_pool.own_adapter` reads them back."""

    def narrowed(values: Any) -> Weight:
        short = values.astype(jnp.bfloat16)
        return Weight.of(np.ascontiguousarray(short if (short == values).all() else values))

    pairs = ((name, zip(HALVES, halves, strict=True)) for name, halves in adapter.items())
    return {f"{name}.{half}": narrowed(values) for name, both in pairs for half, values in both}


def _open(folder: Path) -> tuple[LoraConfig, dict[str, Stored]]:
    """With the tensors that PEFT would use."""
    if not is_there(path := folder / "adapter_config.json"):
        raise ModelError(f"{folder} is no PEFT adapter's folder: it lacks adapter_config.json")
    config, weights = read_lora_config(path), folder / "adapter_model.safetensors"

    def is_used(name: str) -> bool:
        match = _TENSOR.fullmatch(name)
        return not _HARMLESS.search(name) and (not match or config.targets(match[1]))

    tensors = list_tensors(weights if is_there(weights) else folder)
    return config, {name: tensor for name, tensor in tensors.items() if is_used(name)}


def _paired(folder: Path, tensors: Mapping[str, Stored]) -> _Pairs:
    """Those of the text model."""
    stored: _Pairs = {}
    for name, tensor in tensors.items():
        if any(tower.search(name) for tower in _TOWERS.values()):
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
