"""A run card: the YAML file that says how a published GGUF was run, as config keys."""

from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.config.keys import BadKey, find_key
from jaxinfer.config.loading import Layer, read_config_text
from jaxinfer.config.schema import Settings
from jaxinfer.errors import ConfigError

_GENERATION = {
    "max_tokens": "generation.max_tokens",
    "n_ctx": "engine.max_context",
    "n_threads": "engine.threads",
}


class _Reasoning(msgspec.Struct):
    opening_tag: str
    closing_tag: str


class _Postprocessing(msgspec.Struct, forbid_unknown_fields=True):
    decode: Any = None  # only describes
    reasoning_trace: _Reasoning | None = None
    stop_on: list[str | int] | None = None


class _Output(msgspec.Struct):
    postprocessing: _Postprocessing = msgspec.field(default_factory=_Postprocessing)


class _Input(msgspec.Struct):
    preprocessing: list[dict[str, Any]] = []


class _Card(msgspec.Struct, forbid_unknown_fields=True):
    input: _Input = msgspec.field(default_factory=_Input)
    output: _Output = msgspec.field(default_factory=_Output)
    generation: dict[str, Any] = {}
    model: dict[str, Any] = {}
    quantization: Any = None  # these two only describe: the file and the machine decide
    runtime: Any = None


def card_layer(path: Path) -> Layer:
    import yaml  # slow to import, and few starts have a card

    try:
        card = msgspec.convert(yaml.safe_load(read_config_text(path)), _Card)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValueError as error:  # msgspec's, or YAML's for a date that does not exist
        raise ConfigError(f"{path} is not a run card: {error}") from None

    values = {_generation_key(path, name): value for name, value in card.generation.items()}
    values |= {f"model.expect.{n}": value for n, value in card.model.items() if n != "format"}
    for step in card.input.preprocessing:
        if isinstance(tokenize := step.get("tokenize"), dict) and "add_bos" in tokenize:
            values["model.add_bos"] = tokenize["add_bos"]
    after = card.output.postprocessing
    if tags := after.reasoning_trace:
        values["model.reasoning_tags"] = [tags.opening_tag, tags.closing_tag]
    if (stops := after.stop_on) is not None:
        values["generation.ignore_eos"] = "eos_token" not in stops
        values["generation.stop_tokens"] = [
            s for s in stops if s not in ("eos_token", "max_tokens")
        ]
    return Layer(str(path), values)


def _generation_key(path: Path, name: str) -> str:
    try:
        return find_key(Settings, _GENERATION.get(name, f"generation.sampling.{name}")).name
    except BadKey:
        raise ConfigError(f"{path}: generation.{name} is not a key of a run card") from None
