"""From what a user calls a model to its settings and its weights."""

import logging
from pathlib import Path

from jaxinfer import converters
from jaxinfer.checkpoint import Bundle, is_checkpoint, read_checkpoint
from jaxinfer.checkpoint.store import FORMAT_VERSION
from jaxinfer.config import Config, Layer, file_layer, read_config
from jaxinfer.config.schema import Model
from jaxinfer.config.values import is_hub_id
from jaxinfer.console import start_logging
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.storage import cache_folder, digest

log = logging.getLogger(__name__)


def configure(model: str | Path, *overrides: Layer, log_level: str) -> Config:
    """Reads the settings, from `model` itself if it is a TOML file, and starts the log."""
    if str(model).lower().endswith(".toml"):
        base = file_layer(Path(model).expanduser())
    else:
        base = Layer("argument", {"model.path": model})
    config = read_config(base, *overrides)
    if not config.settings.model.path:
        raise ConfigError("model.path is not set")
    start_logging(config.settings.logging.level or log_level)
    for line in config.describe():
        log.info("%s", line)
    return config


def open_model(settings: Model) -> Bundle:
    """A checkpoint's bundle. Any other source is first converted into the cache, once."""
    name = settings.path
    if settings.random_weights:
        return converters.read_model(settings)
    if is_checkpoint(Path(name)) and not settings.quantize:
        return read_checkpoint(Path(name))
    folder = cache_folder("models") / _cache_name(name, settings.quantize)
    if not folder.exists():
        try:
            converters.convert(settings, folder)
        except ModelError:
            if not folder.exists():  # else another process has just converted it
                raise
    return read_checkpoint(folder)


def _cache_name(name: str, packing: str | None) -> str:
    """A hub id keeps its first conversion. A local source is converted again when it changes."""
    path, stamps = Path(name), []
    if not is_hub_id(name):
        try:
            path = path.resolve(strict=True)
            files = sorted(p for p in path.iterdir() if p.is_file()) if path.is_dir() else [path]
            stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        except OSError as error:
            raise ModelError(f"cannot open the model {name}: {error.strerror}") from None
    key = digest(FORMAT_VERSION, str(path), stamps, packing)
    return f"{path.name[:80].replace(':', '-')}-{key[:16]}"
