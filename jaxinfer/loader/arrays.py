"""Between a model's name and plain arrays, in both directions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from jaxinfer.checkpoint.arrays import save_plain
from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.config import Settings
from jaxinfer.config.hub_ids import HubId, is_hub_id
from jaxinfer.config.schema import Model
from jaxinfer.converters import conversion, hub_models
from jaxinfer.converters.arrays import SOURCE, ArrayMatcher, as_files, flattened
from jaxinfer.converters.exporting import Values, values_in_bundle, values_in_safetensors
from jaxinfer.converters.files import read_json
from jaxinfer.converters.locating import kind_of
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.quantizing import quantized
from jaxinfer.converters.safetensors.reader import Files, bundle_from
from jaxinfer.distributed.topology import topology_of
from jaxinfer.errors import ConfigError, ModelError, OutOfReach
from jaxinfer.loader.deployment import needs_workers
from jaxinfer.loader.sources import open_model, standing_in
from jaxinfer.platform.storage import published


@contextmanager
def with_weights(settings: Settings, weights: Any) -> Iterator[None]:
    """Within it, the model opens with those. Afterwards nothing of ours holds them."""
    model, arrays = settings.model, flattened(weights)
    if model.random_weights:
        raise ConfigError("weights cannot be combined with model.random_weights")
    if needs_workers(topology_of(settings)):
        raise ConfigError("weights needs all ranks in this process, and these need workers")
    bundle = _bundle(model, as_files(arrays, np.array))  # a copy, which the caller cannot change
    if any(name.startswith(TABLES) for name in bundle.tensors):
        raise ModelError(f"{bundle.info.name} has n-gram tables, which are read from files alone")
    bundle = quantized(bundle, model.quantize) if model.quantize else bundle
    try:
        with standing_in(model, replace(bundle, checksum="arrays")):
            yield
    finally:
        arrays.clear()


def _bundle(model: Model, files: Files) -> Bundle:
    if folder := _transformers_folder(model.path):
        bundle = bundle_from(folder, SOURCE, files, read_json(folder / "config.json"), {})
        return bundle.with_info(name=model.path) if is_hub_id(model.path) else bundle
    source = open_model(structs.replace(model, quantize=None))
    return ArrayMatcher(source.info).in_place_of(source, files)


def _transformers_folder(name: str) -> Path | None:
    """With the config and tokenizer, unless the source is of another kind."""
    path = Path(HubId.parse(name).path if is_hub_id(name) else name)
    if is_hub_id(name) and path.suffix.lower() not in (".gguf", ".onnx"):
        folder = hub_models.fetch_small_files(name)
        return None if (folder / GENAI_CONFIG).exists() else folder
    if path.name == "config.json" or kind_of(path) == "safetensors":
        return path if path.is_dir() else path.parent
    return None


def read_weights(model: Model) -> Values:
    """It opens the model at once, and reads each weight when that is asked for."""
    is_as_stored = not (model.quantize or model.random_weights)
    if is_as_stored and kind_of(path := conversion.locate(model.path)) == "safetensors":
        return values_in_safetensors(path) or values_in_bundle(open_model(model))
    return values_in_bundle(open_model(model))


def write_plain(model: Model, out: Path) -> None:
    """As an ordinary Orbax checkpoint, whole or not at all."""
    try:
        conversion.require_vacant(out)
        tree = dict(read_weights(model))
        with published(out) as partial:
            save_plain(partial, tree)
    except OSError as error:
        raise OutOfReach(f"cannot convert {model.path} to {out}: {error}") from None
