"""From what a user calls a model to its settings and its weights."""

import logging
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jaxinfer import converters
from jaxinfer.checkpoint import Bundle, is_checkpoint
from jaxinfer.config import Config, Layer, Settings, file_layer, read_config
from jaxinfer.config.card import card_layer
from jaxinfer.config.keys import flatten
from jaxinfer.config.schema import Model
from jaxinfer.converters.locating import origin_of, stamp
from jaxinfer.converters.proposal_head import proposal_head
from jaxinfer.converters.watching import note
from jaxinfer.errors import ConfigError, Error, OutOfReach
from jaxinfer.loader import conversions
from jaxinfer.platform import allocator
from jaxinfer.platform.console import start_logging
from jaxinfer.platform.storage import digest

log = logging.getLogger(__name__)

# A model's own files may tune how it runs, but not choose a path or open a port.
_TUNING = re.compile(r"(engine|generation|speech)\.(?!vad\.model)")


def configure(model: str | Path, *overrides: Layer, log_level: str) -> Config:
    """Reads the settings, from `model` itself if it is a TOML file, and starts the log."""
    allocator.configure()  # before Orbax starts JAX, as it does to open or convert a model
    if str(model).lower().endswith(".toml"):
        note(path := Path(model).expanduser())
        base = file_layer(path)
    else:
        base = Layer("argument", {"model.path": model})
    source = read_config(base, *overrides).settings.model
    if not source.path:
        raise ConfigError("model.path is not set")
    _note_files(base)
    card = [card_layer(source.card)] if source.card else []
    key = os.environ.get("JAXINFER_API_KEY", "").strip()
    environment = Layer("JAXINFER_API_KEY", {"server.api_key": key} if key else {})
    config = read_config(_own_layer(source), *card, base, environment, *overrides)
    start_logging(config.settings.logging.level or log_level)
    for line in config.describe():
        log.info("%s", line)
    return config


def _note_files(layer: Layer) -> None:
    """Those that it names, such as a template, a card or a grammar."""
    texts = (value for value in flatten(Settings, layer.values).values() if isinstance(value, str))
    paths = (layer.folder / os.path.expanduser(text) for text in texts)  # noqa: PTH111 (it never raises)
    note(*filter(os.path.isfile, paths))


def _own_layer(model: Model) -> Layer:
    asked = _own_settings(model)
    return Layer("genai_config.json", {k: v for k, v in asked.items() if _TUNING.match(k)})


def _own_settings(model: Model) -> dict[str, Any]:
    """Those that come with a model. A conversion keeps them, and then needs no network."""
    if model.random_weights:
        return {}
    with suppress(Error):  # opening the model will explain
        if bundle := conversions.cached(origin_of(model)):
            return bundle.info.settings
    try:
        return converters.source_settings(model)
    except OutOfReach:
        if bundle := _earlier(model):
            return bundle.info.settings
        raise


def open_model(settings: Model) -> Bundle:
    """A checkpoint's bundle. Any other source is first converted into the cache, once."""
    is_ready = is_checkpoint(Path(settings.path)) and not settings.quantize
    if settings.random_weights or is_ready:
        return converters.read_model(settings)
    try:
        return conversions.converted(partial(converters.read_model, settings), origin_of(settings))
    except OutOfReach as error:  # an earlier conversion does not stand in for a refused source
        if not (bundle := _earlier(settings)):
            raise
        log.warning("Using an older jaxinfer's conversion, which lacks later fixes: %s", error)
        return bundle


def _earlier(model: Model) -> Bundle | None:
    return conversions.earlier(origin_of(model), origin_of(model, stamp))


def open_proposal_head(settings: Model, bundle: Bundle, rows: int | None) -> Bundle:
    """Of the model that those settings opened. It is made once, and kept in the cache."""
    head = proposal_head(bundle, rows)
    if settings.random_weights or not bundle.is_converted:
        return head
    origin = origin_of(settings)
    origin = replace(origin, options=digest(origin.options, "head", rows))
    head = head.with_info(config=(cut_from := {"cut_from": bundle.checksum}))
    return conversions.converted(lambda: head, origin, lambda kept: kept.info.config == cut_from)
