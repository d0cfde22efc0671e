"""Picks a source's reader, and writes the checkpoint."""

import logging
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.config.hub_ids import HubId, is_hub_id
from jaxinfer.config.schema import Model
from jaxinfer.config.values import format_bytes
from jaxinfer.converters import hub, hub_models, previews
from jaxinfer.converters.files import FOREIGN_SUFFIXES, read_json
from jaxinfer.converters.gguf.reader import read_gguf
from jaxinfer.converters.half_floats import in_bfloat16_if_exact
from jaxinfer.converters.locating import kind_of, origin_of, projector_of, source_files
from jaxinfer.converters.matching import family_of
from jaxinfer.converters.onnx.genai import GENAI_CONFIG, read_genai_config
from jaxinfer.converters.quantizing import quantized
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.converters.safetensors.reader import read_safetensors
from jaxinfer.converters.watching import Watch, blaming_changes, note
from jaxinfer.errors import ModelError, OutOfReach
from jaxinfer.platform.console import progress

log = logging.getLogger(__name__)

_PREVIEW_REQUESTS = 48
_ALONE = ".gguf", *FOREIGN_SUFFIXES  # files that have no config beside them


def convert(model: Model, out: Path) -> None:
    """Writes a checkpoint at `out`, which must not exist yet or be an empty folder."""

    def read() -> Bundle:
        require_vacant(out)
        return read_model(model)

    save(read, origin_of(model), out)


def save(
    read: Callable[[], Bundle],
    origin: Origin,
    out: Path,
    seal: Callable[[Path, Watch], None] = lambda *_: None,
) -> None:
    """Of one model or not at all. `seal` may add to the folder, knowing what was read."""
    source, recorded = origin.source, replace(origin, source=_as_text(origin.source))

    def finish(partial: Path) -> None:
        seal(partial, watch)
        watch.require_unchanged()

    try:
        with blaming_changes() as watch:
            note(*source_files(source))
            with progress(f"Reading {source}"):
                bundle = in_bfloat16_if_exact(read())
            bundle = bundle.with_info(name=_as_text(bundle.info.name), origin=recorded)
            require_room(bundle, out)
            log.info("Converting %s to %s", source, out)
            with progress(f"Converting {bundle.info.name}", len(bundle.tensors)) as advance:
                write_checkpoint(bundle, out, advance, finish)
    except OSError as error:
        if not _is_from(out, recorded):  # else another process has just written the same
            raise OutOfReach(f"cannot convert {source} to {out}: {error}") from None


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def require_vacant(out: Path) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(out.stat().st_mode) or any(out.iterdir()):
            raise ModelError(f"{out} already exists")
        if out.samefile("."):
            raise ModelError("a checkpoint cannot replace the working folder: name a new one")


def _is_from(folder: Path, origin: Origin) -> bool:
    with suppress(OSError):
        return is_checkpoint(folder) and read_checkpoint(folder).info.origin == origin
    return False


def require_room(bundle: Bundle, out: Path, copies: int = 1) -> None:
    needed = copies * sum(tensor.bytes for tensor in bundle.tensors.values())
    free = shutil.disk_usage(next(p for p in out.absolute().parents if p.exists())).free
    if free < needed:
        raise OutOfReach(
            f"{out} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free"
        )


@hub.one_revision()
def read_model(model: Model) -> Bundle:
    if model.random_weights:
        return _read_random(model.path, model.quantize)
    bundle = read_source(model.path, model.overlay, projector_of(model))
    if model.mmproj and (reason := bundle.info.left_out.get("vision")):
        raise ModelError(reason)
    return quantized(bundle, model.quantize) if model.quantize else bundle


def locate(source: str) -> Path:
    note(*source_files(source))
    return hub_models.fetch_model(source) if is_hub_id(source) else Path(source)


@hub.one_revision()
def read_source(source: str, overlay: str | None = None, projector: str | None = None) -> Bundle:
    if is_hub_id(source) and not (previews.current() or hub_models.is_downloaded(source)):
        _refuse_before_download(source, overlay)
    bundle = _read_local(locate(source), overlay, locate(projector) if projector else None)
    return bundle.with_info(name=source) if is_hub_id(source) else bundle


def _refuse_before_download(name: str, overlay: str | None) -> None:
    """Where the hub cannot serve a preview, or only slowly, the download will tell."""
    with suppress(OutOfReach, OSError), previews.previewing(_PREVIEW_REQUESTS):
        path = locate(name)
        if kind_of(path) == "safetensors" and (config := path / "config.json").exists():
            family_of(read_json(config))  # before the header of each shard
        with progress(f"Checking {name}"):
            _read_local(path, overlay, None)


@hub.one_revision()
def source_settings(model: Model) -> dict[str, Any]:
    """The config keys that a source asks for, found without its weights."""
    path = Path(model.path)
    if model.random_weights:
        return {}
    if is_hub_id(model.path) and HubId.parse(model.path).path.suffix.lower() not in _ALONE:
        path = hub_models.fetch_small_files(model.path)
    with suppress(OSError):  # opening the model will explain
        config = (path if path.is_dir() else path.parent) / GENAI_CONFIG
        if path.exists() and config.exists() and kind_of(path) == "ONNX":
            return read_genai_config(config, model.overlay).settings
    return {}


def _read_random(source: str, packing: str | None) -> Bundle:
    """Random weights in the shapes of a config.json, or of the one in a folder or repository."""
    path = hub_models.fetch_config(source) if is_hub_id(source) else Path(source)
    name = source if is_hub_id(source) else path.name.removesuffix(".json")
    return random_bundle(name, read_json(path / "config.json" if path.is_dir() else path), packing)


def _read_local(path: Path, overlay: str | None, projector: Path | None) -> Bundle:
    if (kind := kind_of(path)) == "ONNX":
        from jaxinfer.converters.onnx.folder import open_folder  # onnx is slow to import
        from jaxinfer.converters.onnx.reader import read_onnx

        return read_onnx(open_folder(path, overlay))
    if overlay:
        raise ModelError(f"model.overlay is set, but {path} has no genai_config.json")
    if kind == "safetensors":
        return read_safetensors(path)
    return read_checkpoint(path) if kind == "checkpoint" else read_gguf(path, projector)
