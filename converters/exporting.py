"""A model's values as plain arrays, under the names of its safetensors."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import Naming, family_of
from jaxinfer.converters.safetensors.companions import FLOAT_TYPES
from jaxinfer.converters.safetensors.mlx import as_in_transformers
from jaxinfer.converters.safetensors.reader import quantization_of
from jaxinfer.converters.safetensors.shards import list_tensors
from jaxinfer.converters.safetensors.weights import each_weight
from jaxinfer.layers.recurrent import Convolution
from jaxinfer.layers.weights import modules
from jaxinfer.models.names import Names
from jaxinfer.models.registry import find_family

log = logging.getLogger(__name__)

Values = Iterator[tuple[str, NDArray[np.float32]]]


def values_in_safetensors(source: Path) -> Values | None:
    """Each in the shape that the file gives it. None for MLX's, which has values of its own, and
    for MXFP4, which has a layout of its own."""
    folder, files = source if source.is_dir() else source.parent, list_tensors(source)
    config_json = read_json(folder / "config.json")
    names = (family := family_of(config_json)).safetensors_names
    quantization = quantization_of(folder, config_json)
    if (
        as_in_transformers(files, family)[1] is not names
        or quantization.get("quant_method") == "mxfp4"
    ):
        return None
    no_weights = f"{names.unused}|{names.integers}"
    files = {
        n: x for n, x in files.items() if x.type in FLOAT_TYPES or not re.search(no_weights, n)
    }
    shapes = {name: its.shape for name, its in files.items() if its.type in FLOAT_TYPES}
    weights = each_weight(files, quantization)
    return (
        (name, _in_order(its.read().decode(), its.order).reshape(shapes.get(name, its.shape)))
        for name, its in weights.items()
    )


def values_in_bundle(bundle: Bundle) -> Values:
    """The inverse of `Naming.match`."""
    family = find_family(bundle.info.family)
    network, names = family.network(bundle.info.config), family.safetensors_names
    naming = Naming.of(network, names)
    taps = {f"{n}.weight": its.taps for n, its in modules(network) if isinstance(its, Convolution)}
    if others := sorted({n.partition(".")[0] for n in bundle.tensors.keys() - naming.declared}):
        log.warning("Only a safetensors source gives the weights of these: %s", ", ".join(others))
    for theirs, ours in naming.with_joined(_joined_names(naming)).items():
        if ours[0].endswith(".order"):
            continue
        values = np.concatenate(list(map(partial(_by_expert, bundle, naming), ours)), axis=1)
        if (order := naming.order_of(theirs)) is not None:
            values = values.reshape(-1, *values.shape[2:])[np.argsort(order)].reshape(values.shape)
        if ours[0] in taps:
            values = values.reshape(taps[ours[0]], 1, -1).T
        elif ".experts." in ours[0]:
            values = values.reshape(naming.config.mixture.experts, -1, *values.shape[2:])
        else:
            values = values.reshape(-1, *values.shape[2:])
        if theirs.endswith(names.transposed):
            values = values.mT
        if change := names.change_of(theirs):
            values = change.to_theirs(values)
        if not theirs.endswith(names.zeros) or values.any():
            yield from (
                (name, np.ascontiguousarray(x)) for name, x in _apart(theirs, values, names)
            )


def _apart(name: str, values: Any, names: Names) -> Iterable[tuple[str, Any]]:
    """The tensors that a file has in its place."""
    if ".experts." in name and name.endswith(".weight"):
        return ((name.replace(".experts.", f".experts.{n}."), x) for n, x in enumerate(values))
    for ending, endings in names.parted.items():
        if name.endswith(ending):
            parts = (name.removesuffix(ending) + its for its in endings)
            return zip(parts, np.split(values, len(endings)), strict=True)
    return [(name, values)]


def _joined_names(naming: Naming) -> list[str]:
    return [
        name.removesuffix(parts[0]) + ending
        for ending, parts in naming.names.joined.items()
        for name in naming.stacks
        if name.endswith(parts[0]) and not naming.names.has_experts_apart
    ]


def _by_expert(bundle: Bundle, naming: Naming, name: str) -> Any:
    """With a first axis, also for a weight that is no stack."""
    values, experts = bundle.read_whole(name).decode(), naming.declared[name].experts
    if (
        name.endswith(".weight")
        and (order := name.removesuffix("weight") + "order") in bundle.tensors
    ):
        values = _in_order(values, bundle.read_whole(order).decode())
    stack = values.reshape(experts or 1, -1, *values.shape[1:])
    return stack.swapaxes(1, 2) if name.endswith(naming.names.turned) else stack


def _in_order(values: Any, order: Any) -> Any:
    return values if order is None else values[:, np.argsort(order)]
