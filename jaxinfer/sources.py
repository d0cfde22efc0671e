"""From what a user calls a model to its settings and its weights."""

import glob
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jaxinfer import allocator, converters
from jaxinfer.checkpoint import Bundle, Origin, is_checkpoint, read_checkpoint
from jaxinfer.config import Config, Layer, file_layer, read_config
from jaxinfer.config.card import card_layer
from jaxinfer.config.schema import Model
from jaxinfer.console import start_logging
from jaxinfer.converters.conversion import save
from jaxinfer.converters.locating import origin_of
from jaxinfer.converters.proposal_head import proposal_head
from jaxinfer.errors import ConfigError, Error, ModelError, OutOfReach
from jaxinfer.storage import cache_folder, digest

log = logging.getLogger(__name__)

# A model's own files may tune how it runs, but not choose a path or open a port.
_TUNING = re.compile(r"(engine|generation|speech)\.(?!vad\.model)")


def configure(model: str | Path, *overrides: Layer, log_level: str) -> Config:
    """Reads the settings, from `model` itself if it is a TOML file, and starts the log."""
    allocator.configure()  # before Orbax starts JAX, as it does to open or convert a model
    if str(model).lower().endswith(".toml"):
        base = file_layer(Path(model).expanduser())
    else:
        base = Layer("argument", {"model.path": model})
    source = read_config(base, *overrides).settings.model
    if not source.path:
        raise ConfigError("model.path is not set")
    card = [card_layer(source.card)] if source.card else []
    key = os.environ.get("JAXINFER_API_KEY", "").strip()
    environment = Layer("JAXINFER_API_KEY", {"server.api_key": key} if key else {})
    config = read_config(_own_layer(source), *card, base, environment, *overrides)
    start_logging(config.settings.logging.level or log_level)
    for line in config.describe():
        log.info("%s", line)
    return config


def _own_layer(model: Model) -> Layer:
    asked = _own_settings(model)
    return Layer("genai_config.json", {k: v for k, v in asked.items() if _TUNING.match(k)})


def _own_settings(model: Model) -> dict[str, Any]:
    """Those that come with a model. A conversion keeps them, and then needs no network."""
    if model.random_weights:
        return {}
    with suppress(Error):  # opening the model will explain
        if (folder := _cached(origin_of(model))).exists():
            return read_checkpoint(folder).info.settings
    try:
        return converters.source_settings(model)
    except OutOfReach:
        if folder_before := _earlier(origin_of(model)):
            return read_checkpoint(folder_before).info.settings
        raise


def open_model(settings: Model) -> Bundle:
    """A checkpoint's bundle. Any other source is first converted into the cache, once."""
    is_ready = is_checkpoint(Path(settings.path)) and not settings.quantize
    if settings.random_weights or is_ready:
        return converters.read_model(settings)
    return _converted(partial(converters.read_model, settings), origin_of(settings))


def open_proposal_head(settings: Model, bundle: Bundle, rows: int | None) -> Bundle:
    """Of the model that those settings opened. It is made once, and kept in the cache."""
    head = proposal_head(bundle, rows)
    if settings.random_weights or not bundle.is_converted:
        return head
    origin = origin_of(settings)
    if bundle.info.origin:  # a head is as old as the weights that it is cut from
        origin = replace(origin, converter=bundle.info.origin.converter)
    return _converted(lambda: head, replace(origin, options=digest(origin.options, "head", rows)))


def _converted(read: Callable[[], Bundle], origin: Origin) -> Bundle:
    if not (folder := _cached(origin)).exists():
        folder = _convert(read, origin, folder)
    with suppress(OSError):
        os.utime(folder)  # for pruning by age
    return read_checkpoint(folder)


def _convert(read: Callable[[], Bundle], origin: Origin, folder: Path) -> Path:
    """An earlier conversion stands in for a source that is out of reach, not for a refused one."""
    try:
        save(read, origin, folder)
    except ModelError as error:
        if folder.exists():  # another process has just converted it
            return folder
        if not (isinstance(error, OutOfReach) and (earlier := _earlier(origin))):
            raise
        log.warning("Using an older jaxinfer's conversion, which lacks later fixes: %s", error)
        return earlier
    return folder


def _earlier(origin: Origin) -> Path | None:
    """The last conversion that an older converter made of the same files."""
    found = {}
    for folder in cache_folder("models").glob(f"{glob.escape(_name(origin))}-*"):
        with suppress(ModelError):
            if (theirs := read_checkpoint(folder).info.origin) and origin.supersedes(theirs):
                found[theirs.converter] = folder
    return found[max(found)] if found else None


def _cached(origin: Origin) -> Path:
    return cache_folder("models") / f"{_name(origin)}-{digest(origin)[:16]}"


def _name(origin: Origin) -> str:
    return Path(origin.source).name[:80].replace(":", "-").lstrip(".")
