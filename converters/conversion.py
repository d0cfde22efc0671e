"""Finds a source, picks its reader, and writes the checkpoint."""

import dataclasses
import logging
from pathlib import Path

import msgspec

from jaxinfer.checkpoint import Bundle, is_checkpoint, read_checkpoint, write_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.config.values import is_hub_id
from jaxinfer.console import progress
from jaxinfer.converters import hub
from jaxinfer.converters.files import read_json
from jaxinfer.converters.gguf.reader import read_gguf
from jaxinfer.converters.quantizing import quantized
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.converters.safetensors.reader import read_safetensors
from jaxinfer.errors import ModelError

log = logging.getLogger(__name__)


def convert(model: Model, out: Path) -> None:
    """Writes a checkpoint at `out`, which must not exist yet or be an empty folder."""
    source = model.path
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ModelError(f"{out} already exists")
        bundle = read_model(model)
        log.info("Converting %s to %s", source, out)
        with progress(f"Converting {bundle.info.name}", len(bundle.tensors)) as advance:
            write_checkpoint(bundle, out, advance)
    except OSError as error:
        raise ModelError(f"cannot convert {source} to {out}: {error}") from None


def read_model(model: Model) -> Bundle:
    if model.random_weights:
        return _read_random(model.path, model.quantize)
    bundle = read_source(model.path)
    return quantized(bundle, model.quantize) if model.quantize else bundle


def read_source(source: str) -> Bundle:
    if not is_hub_id(source):
        return _read_local(Path(source))
    bundle = _read_local(hub.fetch_model(source))
    return dataclasses.replace(bundle, info=msgspec.structs.replace(bundle.info, name=source))


def _read_random(source: str, packing: str | None) -> Bundle:
    """Random weights in the shapes of a config.json, or of the one in a folder or repository."""
    path = hub.fetch_file(source, "config.json") if is_hub_id(source) else Path(source)
    name = source if is_hub_id(source) else path.name.removesuffix(".json")
    return random_bundle(name, read_json(path / "config.json" if path.is_dir() else path), packing)


def _read_local(path: Path) -> Bundle:
    if not path.exists():
        raise ModelError(f"there is no model at {path}")
    if is_checkpoint(path):
        return read_checkpoint(path)
    if path.is_dir():
        return read_safetensors(path)
    if path.suffix.lower() == ".safetensors":
        return read_safetensors(path.parent)
    if path.suffix.lower() == ".json":
        raise ModelError(f"{path} holds no weights: name its folder, or set model.random_weights")
    return read_gguf(path)
