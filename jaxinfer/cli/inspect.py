"""`jaxinfer inspect`: what a source holds and whether it will run, without loading its weights."""

import json
from typing import Annotated, Any

import typer

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.config.values import format_bytes


@with_source
def inspect(
    source: Source,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what a model holds and whether it will run. Exits with 1 if it will not."""
    settings = source.settings()
    from jaxinfer.loader.inspection import inspect_model

    facts, entries = inspect_model(settings)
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


def _print(facts: dict[str, Any], types: dict[str, dict[str, int]], entries: list[Any]) -> None:
    for name, value in facts.items():
        if name not in ("runs", "verdict") and value is not None:
            print(f"{name:<25}{('no', 'yes')[value] if isinstance(value, bool) else value}")
    for name, totals in types.items():
        print(f"  {name:<23}{totals['tensors']} tensors, {format_bytes(totals['bytes'])}")
    for entry in entries:
        print(f"  {entry.name}  {entry.type} {list(entry.shape)}")
    print(f"{'Will run' if facts['runs'] else 'Will not run'}: {facts['verdict']}")
