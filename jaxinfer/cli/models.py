"""Commands that fetch, list and remove models."""

import os
import shlex
import sys
from collections import defaultdict
from typing import Annotated

import typer

from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.packed_folders import folder_for
from jaxinfer.cli.arguments import MODEL_HELP, Overrides, Quantize, Source
from jaxinfer.cli.output import show
from jaxinfer.config.hub_ids import HubId, from_url, is_hub_id
from jaxinfer.config.speculative import companion_source
from jaxinfer.config.values import expanded, format_bytes
from jaxinfer.errors import ConfigError
from jaxinfer.loader import cache_folder, hub_names
from jaxinfer.loader.cache_folder import Cached
from jaxinfer.loader.eviction import within_limit

Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]


def pull(model: Model, quantize: Quantize = None, overrides: Overrides = None) -> None:
    """Download and convert a model, or bring it up to date. It then starts with no network."""
    with hub_names.choosing_anew(), within_limit():
        settings = Source(model, quantize=quantize, overrides=overrides).settings()
        from jaxinfer.loader.sources import pull_model

        bundle = pull_model(settings.model)
        if settings.speculative.model:
            pull_model(companion_source(settings))
    size = format_bytes(sum(tensor.bytes for tensor in bundle.tensors.values()))
    show(f"{settings.model.path} is ready: {bundle.info.family}, {size}\n", sys.stdout)


def list_models() -> None:
    """List the models that are in the cache."""
    rows = [("NAME", "SIZE", "USED")]
    for name, entries in sorted(_by_model().items(), key=lambda m: -max(e.used for e in m[1])):
        days = int(min(entry.idle_days for entry in entries))
        used = {0: "today", 1: "yesterday"}.get(days, f"{days} days ago")
        rows.append((name if name.isprintable() else ascii(name), _size(entries), used))
    width = max(len(name) for name, _, _ in rows)
    for name, size, used in rows:
        print(f"{name:<{width}}  {size:<10}  {used}")


def rm(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `list` shows them.")],
) -> None:
    """Remove models from the cache. Their sources stay."""
    cached = _by_model()
    for name in dict.fromkeys(_listed_name(given, cached) for given in models):
        for entry in cached[name]:
            entry.remove()
        show(f"Removed {_size(cached[name])} for {name}\n", sys.stdout)
        if is_hub_id(name):
            _mention_download(HubId.parse(name).repository)


def _by_model() -> dict[str, list[Cached]]:
    """A user's own checkpoint has only packed weights there."""
    conversions, found = cache_folder.conversions(), defaultdict[str, list[Cached]](list)
    sources = {folder_for(entry.path): entry.source for entry in conversions}
    for entry in conversions:
        found[entry.source].append(entry)
    for packed in cache_folder.packed_weights():
        if is_checkpoint(packed.checkpoint):
            found[sources.get(packed.path, str(packed.checkpoint))].append(packed)
    return dict(found)


def _listed_name(given: str, cached: dict[str, list[Cached]]) -> str:
    hub_id, path = from_url(given), expanded(given).absolute()
    for name in (str(path), os.path.realpath(path), hub_id, hub_names.remembered(hub_id)):
        if name in cached:
            return name
    raise ConfigError(f"{given} is not in the cache: see `jaxinfer list`")


def _mention_download(repository: str) -> None:
    from jaxinfer.converters.hub import home_of

    if (home := home_of(repository)).exists():
        print(
            f"Its download stays in {home}, as other programs may use it. "
            f"To free that too: hf cache rm {shlex.quote(f'model/{repository}')}"
        )


def _size(entries: list[Cached]) -> str:
    return format_bytes(sum(entry.bytes for entry in entries))
