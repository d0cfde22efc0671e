"""`jaxinfer inspect`: what a source holds and whether it will run, without loading its weights."""

import json
import math
from typing import Annotated, Any

import msgspec
import typer

from jaxinfer import converters
from jaxinfer.checkpoint import Bundle, shape_of
from jaxinfer.cli.arguments import Card, Model, Overrides, read_settings
from jaxinfer.config import Settings
from jaxinfer.config.values import format_bytes
from jaxinfer.converters.contents import Entry, read_contents
from jaxinfer.converters.locating import locate
from jaxinfer.errors import Error
from jaxinfer.loader.models import model_type


def inspect(
    model: Model,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    card: Card = None,
    overrides: Overrides = None,
) -> None:
    """Show what a model holds and whether it will run. Exits with 1 if it will not."""
    settings = read_settings(model, overrides, {"model.card": card})
    facts: dict[str, Any] = {"source": settings.model.path}
    entries: list[Entry] = []
    if not settings.model.random_weights:
        contents = read_contents(locate(settings.model.path), settings.model.overlay)
        entries = contents.tensors
        facts |= {"format": contents.kind, "architecture": contents.architecture}
    facts |= _verdict(settings)

    types: dict[str, dict[str, int]] = {}
    for entry in sorted(entries, key=lambda entry: -entry.bytes):
        totals = types.setdefault(entry.type, {"tensors": 0, "bytes": 0})
        totals |= {"tensors": totals["tensors"] + 1, "bytes": totals["bytes"] + entry.bytes}
    if as_json:
        listed = {"tensors": [entry._asdict() for entry in entries]} if tensors else {}
        print(json.dumps(facts | {"types": types} | listed))
    else:
        _print(facts, types, entries if tensors else [])
    if not facts["runs"]:
        raise typer.Exit(1)


def _verdict(settings: Settings) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    try:
        bundle = converters.read_model(settings.model)
        facts |= _described(bundle)
        return facts | {"runs": True, "verdict": model_type(bundle).describe(settings, bundle)}
    except Error as error:
        return facts | {"runs": False, "verdict": str(error)}


def _described(bundle: Bundle) -> dict[str, Any]:
    return shape_of(bundle) | {
        "parameters": sum(math.prod(tensor.shape) for tensor in bundle.tensors.values()),
        "tokenizer": bundle.tokenizer_json is not None,
        "chat_template": bundle.chat_template is not None,
        "bos_token_id": bundle.info.bos_token_id,
        **msgspec.to_builtins(bundle.info.generation),
        **bundle.info.settings,
    }


def _print(facts: dict[str, Any], types: dict[str, dict[str, int]], entries: list[Entry]) -> None:
    for name, value in facts.items():
        if name not in ("runs", "verdict") and value is not None:
            print(f"{name:<25}{('no', 'yes')[value] if isinstance(value, bool) else value}")
    for name, totals in types.items():
        print(f"  {name:<23}{totals['tensors']} tensors, {format_bytes(totals['bytes'])}")
    for entry in entries:
        print(f"  {entry.name}  {entry.type} {list(entry.shape)}")
    print(f"{'Will run' if facts['runs'] else 'Will not run'}: {facts['verdict']}")
