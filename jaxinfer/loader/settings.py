"""From what a user gives to the settings. A mistake in those is found before JAX is imported."""

import logging
import os
import re
from pathlib import Path

from jaxinfer.config import Config, Layer, Settings, file_layer, read_config
from jaxinfer.config.card import card_layer
from jaxinfer.config.keys import flatten
from jaxinfer.config.schema import Model
from jaxinfer.config.speculative import check_speculative
from jaxinfer.config.values import expanded
from jaxinfer.converters.locating import source_files
from jaxinfer.converters.watching import note
from jaxinfer.errors import ConfigError
from jaxinfer.loader.hub_names import resolved
from jaxinfer.platform import allocator
from jaxinfer.platform.console import start_logging

log = logging.getLogger(__name__)

# A model's own files may tune how it runs, but not choose a path or open a port.
_TUNING = re.compile(r"(engine|generation|speech)\.(?!vad\.model)")


def base_layer(model: str | Path) -> Layer:
    """From a TOML file, or else with that name as the model's."""
    if not str(model).lower().endswith(".toml"):
        return Layer("argument", {"model.path": model})
    note(path := expanded(model))
    return file_layer(path)


def configure(model: str | Path, *overrides: Layer, log_level: str) -> Config:
    """Reads the settings, from `model` itself if it is a TOML file, and starts the log."""
    return configure_from(base_layer(model), *overrides, log_level=log_level)


def configure_from(base: Layer, *overrides: Layer, log_level: str) -> Config:
    layers = with_environment(base, *overrides)
    if not (given := read_config(*layers).settings).model.path:
        others = ": only serve takes [models]" * bool(given.models)
        raise ConfigError(f"model.path is not set{others}")
    _note_files(base)
    start_logging(given.logging.level or log_level)
    log_settings(config := with_model_files(*layers))
    return config


def with_environment(base: Layer, *overrides: Layer) -> list[Layer]:
    key = os.environ.get("JAXINFER_API_KEY", "").strip()
    return [base, Layer("JAXINFER_API_KEY", {"server.api_key": key} if key else {}), *overrides]


def with_model_files(*given: Layer) -> Config:
    """Adds what the model's card, the hub and the model's own files have to say."""
    source = read_config(*given).settings.model
    layers = [card_layer(source.card), *given] if source.card else [*given]
    check_speculative((settings := read_config(*layers).settings).speculative)
    source_files(source.path)  # which refuses one that is not there
    layers.append(_chosen_files(settings))
    return read_config(_own_layer(read_config(*layers).settings.model), *layers)


def log_settings(config: Config) -> None:
    for name, line in config.describe().items():
        log.log(logging.INFO if name in config.sources else logging.DEBUG, "%s", line)


def _chosen_files(given: Settings) -> Layer:
    """Clients still call the model what the user did."""
    names = {"model.path": given.model.path, "speculative.model": given.speculative.model}
    files = {} if given.model.random_weights else {k: resolved(v) for k, v in names.items()}
    chosen = {key: file for key, file in files.items() if file != names[key]}
    if "model.path" in chosen and not given.server.model_id:
        chosen["server.model_id"] = given.model.path
    return Layer("the hub", chosen)


def _note_files(layer: Layer) -> None:
    """Those that it names, such as a template, a card or a grammar."""
    texts = (value for value in flatten(Settings, layer.values).values() if isinstance(value, str))
    paths = (layer.folder / expanded(text) for text in texts)
    note(*filter(os.path.isfile, paths))


def _own_layer(model: Model) -> Layer:
    allocator.configure()  # before Orbax starts JAX, as it does to open or convert a model
    from jaxinfer.loader.sources import own_settings

    asked = own_settings(model)
    return Layer("genai_config.json", {k: v for k, v in asked.items() if _TUNING.match(k)})
