"""The keys of a genai_config.json, and those that mean the same for every kind of model."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.config.values import Count
from jaxinfer.converters.files import read_json
from jaxinfer.errors import ModelError

REQUIRED: Any = object()
_BEAMS = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1.0, "early_stopping": True}


@dataclass
class Keys:
    """A JSON object that forgets each key once it is taken, so that the others can be listed."""

    path: Path
    left: dict[str, Any]
    prefix: str = ""
    sections: list["Keys"] = field(default_factory=list)

    def take(self, name: str, kind: Any, default: Any = None) -> Any:
        if (value := self.left.pop(name, None)) is None:
            if default is REQUIRED:
                raise ModelError(f"{self.path} lacks {self.prefix}{name}")
            return default
        try:
            return msgspec.convert(value, kind, strict=False)  # provider options are all text
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.path}: {self.prefix}{name} is not valid: {error}") from None

    def expect(self, **values: Any) -> None:
        """Takes each of these keys if it only says what is so anyway."""
        self.left = {k: v for k, v in self.left.items() if k not in values or values[k] != v}

    def section(self, name: str) -> "Keys":
        return self._inner(name, self.take(name, dict[str, Any], {}))

    def named(self, name: str) -> Iterator[tuple[str, "Keys"]]:
        """A list of `{name: object}`. Objects of the same name are one."""
        merged: dict[str, Any] = {}
        for entry in self.take(name, list[dict[str, dict[str, Any]]], []):
            merged = _overlaid(merged, entry)
        return ((key, self._inner(f"{name}.{key}", table)) for key, table in merged.items())

    def untaken(self) -> list[str]:
        inner = (name for section in self.sections for name in section.untaken())
        return [*(self.prefix + name for name in self.left), *inner]

    def _inner(self, name: str, table: dict[str, Any]) -> "Keys":
        self.sections.append(Keys(self.path, dict(table), f"{self.prefix}{name}."))
        return self.sections[-1]


def read_keys(path: Path, overlay: str | None) -> Keys:
    content = read_json(path)
    with suppress(KeyError, TypeError, ValueError):  # an overlay's list adds to a single id too
        content["model"]["eos_token_id"] = [int(content["model"]["eos_token_id"])]
    return Keys(path, _overlaid(content, json.loads(overlay or "{}")))


def _overlaid(base: Any, overlay: Any) -> Any:
    """As in onnxruntime-genai: objects merge, lists grow, and all else is replaced."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        return base | {key: _overlaid(base.get(key), value) for key, value in overlay.items()}
    return base + overlay if isinstance(base, list) and isinstance(overlay, list) else overlay


def search_settings(search: Keys, *names: str) -> dict[str, Any]:
    """With those of the named keys for beams that differ from their defaults."""
    values = {name: search.take(name, type(_BEAMS[name]), _BEAMS[name]) for name in names}
    settings = {f"generation.search.{n}": v for n, v in values.items() if v != _BEAMS[n]}
    if (seed := search.take("random_seed", int, -1)) >= 0:
        settings["generation.sampling.seed"] = seed
    if chunk := search.take("chunk_size", Count):
        settings["engine.prefill_chunk"] = chunk + -chunk % 128
    return settings


def session_settings(owner: Keys) -> dict[str, Any]:
    session = owner.section("session_options")
    settings = {"engine.threads": session.take("intra_op_num_threads", Count) or None}
    for name, provider in session.named("provider_options"):
        if name.lower() == "cuda":
            settings["engine.device"] = provider.take("device_id", Count)
        elif name.lower() != "cpu":
            session.left[f"provider_options.{name}"], provider.left = None, {}
    return {key: value for key, value in settings.items() if value is not None}
