"""Settings from several layers, each overriding the ones before it."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from jaxinfer.config.keys import BadKey, find_key, flatten, keys_of, replace
from jaxinfer.config.schema import Settings
from jaxinfer.errors import ConfigError

_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Layer:
    source: str
    values: Mapping[str, Any]  # nested tables or dotted keys, as written
    folder: Path = field(default_factory=Path.cwd)  # what relative paths start from


@dataclass(frozen=True)
class Config:
    settings: Settings
    sources: Mapping[str, str]  # for each key that was given

    def describe(self) -> dict[str, str]:
        """A line for each key, with its value and source. Secrets are left out."""
        shown = shown_values(self.settings).items()
        return {n: f"{n} = {value} ({self.sources.get(n, 'default')})" for n, value in shown}


def shown_values(settings: Settings) -> dict[str, str]:
    keys = keys_of(Settings).values()
    return {key.name: key.show(attrgetter(key.name)(settings)) for key in keys}


def read_config(*layers: Layer) -> Config:
    values, sources = dict[str, Any](), dict[str, str]()
    for layer in layers:
        try:
            for name, written in flatten(Settings, layer.values).items():
                value = find_key(Settings, name).read(written, layer.folder)
                if name == "models":
                    value = {n: values.get(name, {}).get(n, []) + its for n, its in value.items()}
                is_named = name in ("adapters", "models")
                values[name] = values.get(name, {}) | value if is_named else value
                sources[name] = layer.source
        except BadKey as error:
            raise ConfigError(f"{layer.source}: {error}") from None
    return Config(replace(Settings(), values), sources)


def read_config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is too large for a config file: the limit is 1 MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text, as a config file must be") from None


def file_layer(path: Path) -> Layer:
    try:
        return Layer(str(path), tomllib.loads(read_config_text(path)), path.absolute().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def flag_layer(assignments: Iterable[str]) -> Layer:
    """`--set section.key=value` flags. Values are TOML, but text needs no quotes."""
    values = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError("--set takes section.key=value")
        value: Any = text
        with suppress(tomllib.TOMLDecodeError):
            value = tomllib.loads(f"value = {text}")["value"]
        key = keys_of(Settings).get(name.strip())
        values[name.strip()] = text if key and key.is_text and not isinstance(value, str) else value
    return Layer("--set", values)
