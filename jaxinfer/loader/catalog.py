"""The models that an operator has named for one server, and the settings of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxinfer.config import Layer, Settings, read_config
from jaxinfer.config.hub_ids import is_hub_id
from jaxinfer.config.keys import changed, flatten
from jaxinfer.config.speculative import check_speculative
from jaxinfer.converters.names import model_name
from jaxinfer.errors import ConfigError
from jaxinfer.loader.settings import log_settings, with_environment, with_model_files
from jaxinfer.models.task import Task
from jaxinfer.platform.console import start_logging

_NOT_INHERITED = re.compile(r"(model|speculative)\..*|adapters|server\.model_id")
_SERVERS_OWN = re.compile(
    r"(server|logging|cli|distributed)\.(?!unload_after).*|models|engine\.device"
)


@dataclass(frozen=True)
class Entry:
    name: str | None  # None for `[model]`, unless `server.model_id` names it
    own: Sequence[Layer]
    shared: Sequence[Layer]  # the top-level sections, which are defaults for every model

    @property
    def written(self) -> Settings:
        """Found without opening the model."""
        return read_config(*self.own).settings

    def settings(self) -> Settings:
        """It opens the model, as only its task tells which of the defaults apply."""
        source = with_model_files(*self.own).settings.model
        from jaxinfer.loader.sources import open_model
        from jaxinfer.loader.validation import is_ignored, task_of, use_of

        task = task_of(bundle := open_model(source))
        trained = bundle.info.config.get("max_position_embeddings")

        def applies(key: str, value: Any) -> bool:
            if key == "engine.max_context" and isinstance(value, int):
                return task is Task.GENERATE and value <= (trained or value)
            if key in ("pooling.mode", "pooling.normalize"):
                return use_of(bundle) == "embed"
            return not is_ignored(key, task)

        inherited = (
            replace(its, values={k: v for k, v in its.values.items() if applies(k, v)})
            for its in self.shared
        )
        return with_model_files(*inherited, *self.own).settings


def name_for(source: str) -> str:
    """What clients call a model that has been given no name."""
    if is_hub_id(source) and not Path(source).exists():
        return source
    path = Path(source).expanduser().resolve()
    return model_name(path) if path.suffix.lower() == ".gguf" else path.name


def read_catalog(base: Layer, *overrides: Layer) -> tuple[Settings, list[Entry]]:
    """The server's settings, and its models with the default one first. It starts the log."""
    layers = with_environment(base, *overrides)
    settings = (config := read_config(*layers)).settings
    if key := next((key for key in changed(settings) if key.startswith("distributed.")), None):
        raise ConfigError(f"{key} is set, but a server with [models] runs on one device")
    own, shared = ([_part(its, is_own) for its in layers] for is_own in (True, False))
    entries = [
        Entry(name, [_table(name, *table) for table in tables], shared)
        for name, tables in settings.models.items()
    ]
    if settings.model.path:
        entries.insert(0, Entry(settings.server.model_id or None, own, shared))
    elif keys := [key for key in config.sources if _NOT_INHERITED.fullmatch(key)]:
        raise ConfigError(f"{keys[0]} is set, but model.path is not: set it in [models.NAME]")
    for entry in entries:
        if not (written := entry.written).model.path:
            raise ConfigError(f"models.{entry.name}.path is not set")
        check_speculative(written.speculative)
    start_logging(settings.logging.level or "info")
    log_settings(config)
    return settings, entries


def _part(layer: Layer, is_own: bool) -> Layer:
    """What it says of the default model alone, or else the rest."""
    flat = flatten(Settings, layer.values).items()
    kept = {k: v for k, v in flat if k != "models" and bool(_NOT_INHERITED.fullmatch(k)) == is_own}
    return replace(layer, values=kept)


def _table(name: str, table: Mapping[str, Any], folder: Path) -> Layer:
    """It has the keys of `[model]`, and any other section."""

    def is_section(key: str, value: Any) -> bool:
        head, dot, _ = key.partition(".")
        return head in Settings.__struct_fields__ and bool(dot or isinstance(value, Mapping))

    values = {key if is_section(key, its) else f"model.{key}": its for key, its in table.items()}
    if key := next(filter(_SERVERS_OWN.fullmatch, flatten(Settings, values)), None):
        raise ConfigError(f"[models.{name}] sets {key}, which is the whole server's")
    return Layer(f"[models.{name}]", values, folder)
