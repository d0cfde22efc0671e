"""Silero's weights, from its makers' ONNX or safetensors files.

Their names differ from file to file, so they are told by their shapes.
"""

import importlib.util
import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo
from jaxinfer.converters.safetensors.shards import list_tensors
from jaxinfer.converters.watching import unchanging
from jaxinfer.converters.weights import Weight, bare_bundle
from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.silero import Silero

Named = dict[str, NDArray[Any]]

_KERNELS = {
    "stft": (258, 1, 256),  # that for 8 kHz is smaller
    "convolutions.0": (128, 129, 3),
    "convolutions.1": (64, 128, 3),
    "convolutions.2": (64, 64, 3),
    "convolutions.3": (128, 64, 3),
    "head": (1, 128, 1),
}


def packaged_file() -> Path | None:
    """That of the `silero-vad` package, which is not imported, as it would import torch."""
    spec = importlib.util.find_spec("silero_vad")
    return Path(spec.origin).parent / "data" / "silero_vad.onnx" if spec and spec.origin else None


@unchanging()
def read_silero(path: Path) -> Bundle:
    if not path.is_file():
        raise ModelError(f"there is no voice activity detector at {path}")
    for named in _tensors_of(path):
        if weights := _match(named):
            return _bundle(path.name, weights)
    raise ModelError(f"{path} is not Silero's detector, of version 5 or later, for 16 kHz")


def _tensors_of(path: Path) -> Iterator[Named]:
    if path.suffix.lower() == ".safetensors":
        yield {name: stored.read() for name, stored in list_tensors(path).items()}
        return
    from onnx import numpy_helper  # which is slow to import

    from jaxinfer.converters.onnx.file import read_file

    model, stored = read_file(path)
    yield {name: tensor.read() for name, tensor in stored.items()}
    for branch in (
        a.g for node in model.graph.node if node.op_type == "If" for a in node.attribute
    ):
        constants = (n for n in branch.node if n.op_type == "Constant" and n.attribute[0].t.dims)
        named = {t.name: t for t in branch.initializer}
        named |= {node.output[0]: node.attribute[0].t for node in constants}
        yield {n: numpy_helper.to_array(t) for n, t in named.items() if not t.data_location}


def _match(named: Named) -> dict[str, Weight] | None:
    by_shape = {values.shape: name for name, values in named.items()}
    theirs: dict[str, str] = {}
    for module, shape in _KERNELS.items():
        name = by_shape.get(shape, "")
        theirs |= {f"{module}.weight": name, f"{module}.bias": name.removesuffix("weight") + "bias"}
    for side, leaf in product(("ih", "hh"), ("weight", "bias")):
        theirs[f"lstm.{side}.{leaf}"] = next((n for n in named if n.endswith(f"{leaf}_{side}")), "")
    weights = {}
    for name, declared in declared_weights(Silero()).items():
        if (values := named.get(theirs[name])) is None or values.size != math.prod(declared.shape):
            return None
        weights[name] = Weight.of(values.reshape(declared.shape).astype(np.float32))
    return weights


def _bundle(name: str, weights: dict[str, Weight]) -> Bundle:
    return bare_bundle(ModelInfo(name, "silero", {}), weights)
