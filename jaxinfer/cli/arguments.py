"""What every command takes."""

from typing import Annotated, Any

import typer

from jaxinfer.config import Layer, Settings, flag_layer
from jaxinfer.config.schema import Speculative
from jaxinfer.loader.sources import configure
from jaxinfer.platform.shortages import require_spare_files

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub id, hub/id:file.gguf, a safetensors or ONNX folder, a .gguf, "
        "a checkpoint or a .toml.",
    ),
]
Card = Annotated[
    str | None, typer.Option(metavar="FILE", help="A run card, whose settings apply to MODEL.")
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


def read_settings(
    model: str,
    overrides: list[str] | None,
    flags: dict[str, Any] | None = None,
    log_level: str = "warning",
) -> Settings:
    """`flags` are a command's named flags by config key, with None for those not given.

    Within a table, None restores a key's default.
    """
    require_spare_files()
    named = Layer("flag", {key: value for key, value in (flags or {}).items() if value is not None})
    return configure(model, flag_layer(overrides or []), named, log_level=log_level).settings
