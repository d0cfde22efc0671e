"""Matching a file's config and tensors to what a family declares."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from numpy.typing import NDArray

from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.layers.predictor import PREFIX
from jaxinfer.layers.weights import Declared, declared_weights, modules
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import table
from jaxinfer.quant import Floats

log = logging.getLogger(__name__)

_ROPE_KEYS = "rope_parameters", "rope_scaling", "rope_theta"


def family_of(config_json: dict[str, Any]) -> Family:
    is_drafter = "dflash_config" in config_json  # which calls itself a qwen3
    return find_family("dflash" if is_drafter else config_json.get("model_type"))


def family_and_config(config_json: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Also where the sizes are nested in `text_config`."""
    family, nested = family_of(config_json), table(config_json, "text_config")
    outer = dict(config_json)
    if any(nested.get(key) for key in _ROPE_KEYS):  # two layouts must not be mixed
        outer = {key: value for key, value in outer.items() if key not in _ROPE_KEYS}
    tied = {"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {}
    return family, family.configure(outer | nested | tied)


def text_name(name: str) -> str:
    """What a tensor of a model with several towers would be called in its text model alone."""
    return name.replace("language_model.", "", 1)


def their_names(model: nnx.Module, names: Names) -> dict[str, list[str]]:
    """For each tensor of a file, the weights that it stacks."""
    made = {name: i for i, (name, _) in enumerate(modules(model))}
    stacks: dict[str, list[str]] = {}
    for name in sorted(
        declared_weights(model), key=lambda name: made.get(name.rpartition(".")[0], 0)
    ):
        stacks.setdefault(names(name), []).append(name)
    return stacks


def match_weights(
    path: Path, family: Family, config: Mapping[str, Any], found: Mapping[str, Weight], names: Names
) -> dict[str, Weight]:
    """The file's weights by our names. One left over would change what the model computes."""
    return match_module(path, family.network(config), found, names)


def match_predictor(
    path: Path,
    family: Family,
    config: Mapping[str, Any],
    find: Callable[[], Mapping[str, Weight]],
    names: Names | None,
) -> dict[str, Weight]:
    """The weights for multi-token prediction. A model runs without, so a fault only drops them."""
    try:
        if not (found := find()) or not names or not (model := family.build(config).predictor()):
            return {}
        weights = match_module(path, model, found, names)
        if any(weight.order is not None for weight in weights.values()):
            raise ModelError("they are in activation order")
    except ModelError as error:
        log.warning("The weights for multi-token prediction are left out: %s", error)
        return {}
    return {PREFIX + name: weight for name, weight in weights.items()}


def match_module(
    path: Path, model: nnx.Module, found: Mapping[str, Weight], names: Names
) -> dict[str, Weight]:
    return Naming.of(model, names).match(path, found)


class Naming(NamedTuple):
    """A network's weights, as a file format has them."""

    names: Names
    declared: dict[str, Declared]  # with those that it has turned, turned
    stacks: dict[str, list[str]]  # `their_names`
    config: Any  # for `Names.orders`

    @staticmethod
    def of(model: nnx.Module, names: Names) -> "Naming":
        declared = declared_weights(model)
        declared |= {n: its.turned for n, its in declared.items() if n.endswith(names.turned)}
        return Naming(names, declared, their_names(model, names), getattr(model, "config", None))

    def order_of(self, theirs: str) -> NDArray[Any] | None:
        orders = (its for ending, its in self.names.orders.items() if theirs.endswith(ending))
        return next((order(self.config) for order in orders), None)

    def with_joined(self, found: Iterable[str]) -> dict[str, list[str]]:
        """The stacks of a file that has those tensors."""
        stacks = dict(self.stacks)
        for ending, endings in self.names.joined.items():
            for joined in (name for name in found if name.endswith(ending)):
                parts = [joined.removesuffix(ending) + part for part in endings]
                if all(part in stacks for part in parts):
                    stacks[joined] = [name for part in parts for name in stacks.pop(part)]
        return stacks

    def match(self, path: Path, found: Mapping[str, Weight]) -> dict[str, Weight]:
        found, zeros = _with_parts_stacked(found, self.names), {}
        for theirs, (ours, *_) in self.with_joined(found).items():
            if theirs not in found and not theirs.endswith(self.names.zeros):
                raise ModelError(f"{path} lacks the tensor {theirs}")
            if theirs not in found:
                zeros[ours] = Weight.of(np.zeros(self.declared[ours].shape, np.float32))
        return self.match_some(path, found) | zeros

    def match_some(self, path: Path, found: Mapping[str, Weight]) -> dict[str, Weight]:
        names, declared, weights = self.names, self.declared, dict[str, Weight]()
        stacks = self.with_joined(found := _with_parts_stacked(found, names))
        for theirs, ours in (pair for pair in stacks.items() if pair[0] in found):
            first, rows = declared[ours[0]], [declared[name].shape[0] for name in ours]
            weight = _as_declared(found[theirs], theirs, names, first)
            if weight.shape != (shape := (sum(rows), *first.shape[1:])):
                raise ModelError(
                    f"{path}: {theirs} has shape {weight.shape}, but the config implies {shape}"
                )
            if (order := self.order_of(theirs)) is not None:
                weight = weight.rows(order)
            weights |= zip(ours, weight.split(rows, first.experts or 1), strict=True)
        if extra := [
            name for name in sorted(found.keys() - stacks) if not _is_zero_bias(name, found)
        ]:
            raise ModelError(
                f"{path} has tensors that its architecture does not use, such as {extra[0]}"
            )
        turned = (name for name in weights if name.endswith(names.turned))
        return weights | {name: weights[name].turned(declared[name].experts) for name in turned}


def _with_parts_stacked(found: Mapping[str, Weight], names: Names) -> dict[str, Weight]:
    left = dict(found)
    for ending, endings in names.parted.items():
        for start in (n.removesuffix(endings[0]) for n in found if n.endswith(endings[0])):
            parts = [left.pop(start + part) for part in endings if start + part in left]
            if len(parts) == len(endings) and len({part.info for part in parts}) == 1:
                left[start + ending] = Weight.stacked(parts)
    return left


def _as_declared(weight: Weight, theirs: str, names: Names, declared: Declared) -> Weight:
    is_turned = theirs.endswith(names.either_way) and weight.shape[1:] != declared.shape[1:]
    if (is_turned or theirs.endswith(names.transposed)) and isinstance(weight.info.format, Floats):
        return weight.turned(declared.experts or 1)
    if declared.axes == ("taps",):
        return weight.by_tap()
    is_kernel = declared.axes[-1] == "kernel" or weight.shape[1:] == (1,)  # of a convolution
    if is_kernel and isinstance(weight.info.format, Floats) and weight.shape != declared.shape:
        fits = math.prod(weight.shape) == math.prod(declared.shape)
        return weight.reshaped(declared.shape) if fits else weight
    if len(declared.shape) < len(weight.shape):  # the vectors of experts, or of groups of heads
        return weight.mapped(lambda rows: rows.ravel(), (math.prod(weight.shape),))
    if declared.shape == (1, *weight.shape):
        return weight.mapped(lambda vector: vector[None], declared.shape)
    change = names.change_of(theirs)
    return weight.mapped(change.to_ours, weight.shape) if change else weight


def _is_zero_bias(name: str, found: Mapping[str, Weight]) -> bool:
    """AutoGPTQ gives one to every matrix."""
    return name.endswith(".bias") and not found[name].read().decode().any()
