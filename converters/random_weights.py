"""A model of real shapes and random values, for benchmarks."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np
from jax import ShapeDtypeStruct

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo, TensorInfo
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.converters import towers
from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.quantizing import quantized
from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.family import LanguageModel
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.pieces import take
from jaxinfer.quant.quantize import has_encoder, quantize

log = logging.getLogger(__name__)

_FLOATS = Floats("bfloat16")
_DISTINCT_ROWS = 1024
_SPREAD = 0.02


def random_bundle(name: str, config_json: dict[str, Any], packing: str | None = None) -> Bundle:
    family, config = family_and_config(config_json)
    model, text = family.network(config), config_json.get("text_config") or config_json
    predicts = text.get("mtp_num_hidden_layers")
    declared = model.possible_weights() if predicts else declared_weights(model)
    modalities: dict[str, Any] = {}
    for kind in (
        k for k in towers.kinds_of(family) if config_json.get(f"{k.modality}_config") is not None
    ):
        try:
            fields = kind.read_config(config_json, towers.processors(None))
            its = towers.configure(kind.name, fields, Path(name))
        except ModelError as error:  # the text model runs without
            log.warning("The %s tower is left out: %s", kind.modality, error)
            continue
        declared |= declared_weights(kind.model_type(its), f"{kind.modality}.")
        modalities[kind.modality] = msgspec.to_builtins(its)
    tensors = {name: TensorInfo(_FLOATS, weight.shape) for name, weight in declared.items()}
    for table in model.ngrams if isinstance(model, LanguageModel) else ():
        tensors[f"{TABLES}{table.layer}.0"] = TensorInfo(_FLOATS, table.shape)
    info = ModelInfo(name, family.name, config, **modalities)
    bundle = Bundle(info, tensors, lambda: iter(()))
    return with_random_values(info, (quantized(bundle, packing) if packing else bundle).tensors)


def with_random_values(info: ModelInfo, tensors: dict[str, TensorInfo]) -> Bundle:
    make = _maker(tensors)
    return Bundle(
        info,
        tensors,
        lambda: ((name, make(name)) for name in tensors),
        cutter=lambda name, piece: take(make(name), piece),
        checksum="random",
    )


def _maker(tensors: dict[str, TensorInfo]) -> Callable[[str], Tensor]:
    """A tensor's values follow from its name, so that every rank makes the same."""

    def normal(random: np.random.Generator, *shape: int) -> Any:
        return (_SPREAD * random.standard_normal(shape, np.float32)).astype(jnp.bfloat16)

    @cache
    def rows(format: Format, columns: int) -> Tensor:
        """Drawing and packing billions of numbers would take minutes, so matrices share rows."""
        random, shape = np.random.default_rng(0), (_DISTINCT_ROWS, columns)
        if isinstance(format, Floats):
            return Tensor.of_floats(normal(random, *shape).astype(format.dtype, copy=False))
        if has_encoder(format):
            return quantize(Tensor.of_floats(normal(random, *shape)), format)
        return _random_codes(random, format, shape)

    def make(name: str) -> Tensor:
        info, random = tensors[name], np.random.default_rng(list(name.encode()))
        if len(info.shape) > 1:
            chosen = random.integers(_DISTINCT_ROWS, size=info.shape[0])
            return rows(info.format, info.shape[1]).take_rows(chosen)
        values = normal(random, *info.shape)
        ones = np.full_like(values, -1 if name.endswith(("decay.weight", "_min")) else 1)
        return Tensor.of_floats(values if name.endswith("bias") else ones)

    return make


def _random_codes(random: np.random.Generator, format: Format, shape: tuple[int, int]) -> Tensor:
    """Any bits, with scales that give the usual spread. Half the rows are negated, as a mean that
    all shared would swamp the rest of a product."""

    def part(name: str, like: ShapeDtypeStruct) -> Any:
        if like.dtype.kind not in "iu":
            return random.uniform(0.5, 1, like.shape).astype(like.dtype)
        if name == "scales":  # a power of two, in a byte
            return random.integers(119, 122, like.shape, np.uint8)
        values = random.integers(256, size=like.size * like.dtype.itemsize, dtype=np.uint8)
        values[values & 0x7F == 0x7F] = 0  # no NaN
        return values.view(like.dtype).reshape(like.shape)

    parts = {name: part(name, like) for name, like in format.parts(shape).items()}
    factors = random.choice([-_SPREAD, _SPREAD], (shape[0], 1)) / format.decode(parts).std()
    floats = {
        n: (p * factors).astype(p.dtype) for n, p in parts.items() if p.dtype.kind not in "iu"
    }
    return Tensor(format, shape, parts | floats)
