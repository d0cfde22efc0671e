"""What every command takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxinfer.config import Layer, Settings, file_layer, flag_layer, read_config
from jaxinfer.config.schema import Speculative
from jaxinfer.config.values import expanded
from jaxinfer.errors import ConfigError, RequestError
from jaxinfer.loader.settings import base_layer, configure_from
from jaxinfer.platform.shortages import require_spare_files

MODEL_HELP = (
    "A hub id or URL, owner/model-GGUF:TAG, a safetensors or ONNX folder, a .gguf, "
    "a checkpoint or a .toml."
)
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT", help="Of float weights: int8, int6, int5, int4, int3, fp8 or nvfp4."
    ),
]
Adapter = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="A PEFT LoRA adapter to answer with.")
]
Spec = Annotated[
    str | None,
    typer.Option(
        metavar="BACKEND", help="Speculate: auto, ngram, draft, mtp, dflash, dflash2 or none."
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Overrides a key of the config."),
]


def spec_flags(backend: str | None) -> dict[str, Any]:
    """`none` also drops the config's other keys for speculation."""
    cleared = dict.fromkeys(Speculative.__struct_fields__) if backend == "none" else {}
    return {"speculative": cleared | {"backend": backend}} if backend else {}


@dataclass(frozen=True)
class Source:
    """The arguments of every command that runs a model."""

    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file, which may name the model.")
    ] = None
    max_context: Annotated[
        int | None,
        typer.Option("--max-context", "--max-model-len", help="Tokens of a prompt and its reply."),
    ] = None
    threads: Annotated[int | None, typer.Option(help="Of the CPU kernels.")] = None
    quantize: Quantize = None
    card: Annotated[
        str | None, typer.Option(metavar="FILE", help="A run card, whose settings apply to MODEL.")
    ] = None
    overrides: Overrides = None

    def split(self, last: str | None) -> tuple["Source", str | None]:
        """If --config names the model, a single argument is the one that would follow MODEL."""
        if last is None and self.config and read_config(self._base()).settings.model.path:
            return replace(self, model=None), self.model
        return self, last

    def settings(self, flags: dict[str, Any] | None = None, log_level: str = "warning") -> Settings:
        return configure_from(*self.layers(flags), log_level=log_level).settings

    def layers(self, flags: dict[str, Any] | None = None) -> list[Layer]:
        """`flags` are a command's own by config key, with None for those not given.

        Within a table, None restores a key's default.
        """
        require_spare_files()
        common = {
            "model.path": self.model if self.config else None,
            "model.card": self.card,
            "model.quantize": self.quantize,
            "engine.max_context": self.max_context,
            "engine.threads": self.threads,
        }
        named = {key: value for key, value in (common | (flags or {})).items() if value is not None}
        return [self._base(), flag_layer(self.overrides or []), Layer("flag", named)]

    def _base(self) -> Layer:
        if self.config:
            return file_layer(expanded(self.config))
        if self.model is None:
            raise ConfigError("name a MODEL, or a file with --config")
        return base_layer(self.model)


def with_source(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a `Source` in place of the command's first parameter."""
    shared, (_, *own) = (
        inspect.signature(Source).parameters,
        inspect.signature(command).parameters.values(),
    )

    @wraps(command)
    def call(**given: Any) -> None:
        command(Source(**{name: given.pop(name) for name in shared}), **given)

    model, *options = shared.values()
    each = [its.replace(kind=its.KEYWORD_ONLY) for its in (model, *own, *options)]
    vars(call)["__signature__"] = inspect.Signature(each)
    call.__annotations__ = {its.name: its.annotation for its in each}
    return call


def read_settings(model: str, overrides: list[str] | None) -> Settings:
    return Source(model, overrides=overrides).settings()


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RequestError(f"cannot read {path} as UTF-8 text: {error}") from None
