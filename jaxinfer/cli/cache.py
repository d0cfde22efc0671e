"""`jaxinfer cache`: lists and prunes conversions and executables."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from jaxinfer.config.values import format_bytes
from jaxinfer.converters.locating import CONVERTER_VERSION
from jaxinfer.errors import ConfigError
from jaxinfer.loader import cache_folder
from jaxinfer.loader.eviction import cache_limit
from jaxinfer.platform.storage import cache_root

app = typer.Typer(help="List or prune converted models and executables.", rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


@app.command("list")
def list_entries() -> None:
    """Show what is cached."""
    models, programs = cache_folder.conversions(), cache_folder.executables()
    print(f"{cache_root()}, with a limit of {format_bytes(cache_limit())}")
    print(f"{_total(models, 'conversion')}, {_total(programs, 'executable')}")
    print(f"{_total(cache_folder.packed_weights(), 'set')} of packed weights")
    if contexts := cache_folder.contexts():
        print(f"{_total(contexts, 'file')} of contexts")
    for entry in models:
        is_older = entry.conversion.origin.converter < CONVERTER_VERSION
        older = " (by an older jaxinfer: the next start converts it again)" * is_older
        note = f" (stale: {flaw})" if (flaw := _flaw(entry)) else older
        print(
            f"  {entry.path.name}  {format_bytes(entry.bytes)}, idle for {entry.idle_days:.0f} days"
        )
        print(f"    {entry.source}{note}")


@app.command()
def prune(
    names: Annotated[
        list[str] | None, typer.Argument(help="Conversions, by their listed name or source.")
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="All that has been idle this long.")
    ] = None,
    executables: Annotated[bool, typer.Option("--executables", help="All executables.")] = False,
    contexts: Annotated[bool, typer.Option("--contexts", help="The KV cache on disk.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Everything.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove what is named. With nothing named, remove the stale conversions."""
    models, wanted = cache_folder.conversions(), set(names or [])
    if unknown := wanted - {name for entry in models for name in (entry.path.name, entry.source)}:
        raise ConfigError(f"{min(unknown)} is not in the cache: see `jaxinfer cache list`")
    days = 0 if everything else float("inf") if older_than is None else older_than
    if wanted or executables or contexts or everything or older_than is not None:
        models = [m for m in models if m.idle_days >= days or wanted & {m.path.name, m.source}]
    else:
        models = [entry for entry in models if _flaw(entry)]
    programs = [p for p in cache_folder.executables() if executables or p.idle_days >= days]
    checksums = [entry for entry in cache_folder.checksums() if entry.idle_days >= days]
    packed = [entry for entry in cache_folder.packed_weights() if entry.idle_days >= days]
    pages = [entry for entry in cache_folder.contexts() if contexts or entry.idle_days >= days]
    if not dry_run:
        cache_folder.sweep_leftovers()
        for entry in [*models, *programs, *checksums, *packed, *pages]:
            entry.remove()
    verb = "Would remove" if dry_run else "Removed"
    print(f"{verb} {_total(models, 'conversion')}, {_total(programs, 'executable')}")
    for entry in models:
        print(f"  {entry.path.name}")
    if pages:
        print(f"{verb} {_total(pages, 'file')} of contexts")


def _flaw(entry: cache_folder.Converted) -> str:
    """Why no start would use it again."""
    from jaxinfer.loader.conversions import flaw

    found = "it has been converted again" if entry.is_superseded else flaw(entry.conversion)
    with suppress(OSError):  # examining it is no use of it
        os.utime(entry.path, (entry.used, entry.used))
    return found


def _total(entries: Sequence[cache_folder.Cached], noun: str) -> str:
    size = format_bytes(sum(entry.bytes for entry in entries))
    return f"{len(entries)} {noun}{'s' * (len(entries) != 1)} ({size})"
