"""Keeping the cache within its limit. Nothing goes that could not be made again with no network."""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.packed_folders import folder_for
from jaxinfer.config.hub_ids import is_hub_id
from jaxinfer.config.values import format_bytes, read_size
from jaxinfer.converters.hub_pins import pin
from jaxinfer.errors import ConfigError, Error
from jaxinfer.loader import cache_folder
from jaxinfer.loader.cache_folder import Cached, Converted
from jaxinfer.platform.storage import cache_root, has_grown_by

log = logging.getLogger(__name__)

_DISK_SHARE = 0.2
_IDLE_DAYS = 30  # after which it is taken to be another version's, which is no longer installed
_GROWTH = 2**28  # bytes that are written between two checks, unless the limit is small
_CLOCK_SECONDS = 2  # by which a file's time may lag


def cache_limit() -> int:
    if written := os.environ.get("JAXINFER_CACHE_LIMIT", "").strip():
        try:
            return read_size(written)
        except ValueError as error:
            raise ConfigError(f"JAXINFER_CACHE_LIMIT is {written!r}: {error}") from None
    existing = next(filter(os.path.exists, [cache_root(), *cache_root().parents]))
    return int(_DISK_SHARE * shutil.disk_usage(existing).total)


@contextmanager
def within_limit() -> Iterator[None]:
    """Tidies the cache after the block, but for what that has used."""
    limit, began = cache_limit(), time.time() - _CLOCK_SECONDS
    yield
    if has_grown_by(min(_GROWTH, limit // 100)):
        with suppress(OSError, ConfigError):  # the cache may be one that others fill
            tidy(limit, began)


def tidy(limit: int, spared_since: float) -> None:
    """Removes what is outdated, and then what was used least recently."""
    cache_folder.sweep_leftovers()
    models, packed = cache_folder.conversions(), cache_folder.packed_weights()
    derived = [*packed, *cache_folder.executables(), *cache_folder.checksums()]
    # A conversion that is named as a checkpoint shows its use only in its packed weights.
    twins = {entry.path: entry.used for entry in packed}
    models = [replace(e, used=max(e.used, twins.get(folder_for(e.path), 0))) for e in models]
    older = [entry for entry in models if entry.is_superseded]
    outdated = {entry.path for entry in derived + older if entry.idle_days > _IDLE_DAYS}
    outdated |= {entry.path for entry in packed if not is_checkpoint(entry.checkpoint)}
    entries = sorted([*derived, *models], key=lambda e: (e.path not in outdated, e.used))
    size = sum(entry.bytes for entry in entries)
    for entry in entries:
        is_excess = size > limit and entry.used < spared_since and _can_be_made_again(entry)
        if entry.path in outdated or is_excess:
            log.debug("Removing %s from the cache", entry.path)
            entry.remove()
            size -= entry.bytes
            if isinstance(entry, Converted) and not entry.is_superseded:
                for commit in _commits_of(entry) if is_hub_id(entry.source) else ():
                    pin(entry.source, commit)
    if size > limit:
        log.info(
            "The cache holds %s, and its limit is %s: `jaxinfer rm` frees more",
            *map(format_bytes, (size, limit)),
        )


def _can_be_made_again(entry: Cached) -> bool:
    if not isinstance(entry, Converted):
        return True
    with suppress(Error):
        is_known = len(_commits_of(entry)) == is_hub_id(entry.source)  # which can be pinned
        is_here = is_known and all(Path(path).exists() for path in _downloads(entry))
        return is_here and entry.conversion.is_current(reread=False)
    return False


def _downloads(entry: Converted) -> list[str]:
    return entry.conversion.provenance.downloads if entry.conversion.provenance else []


def _commits_of(entry: Converted) -> set[str]:
    return set(re.findall("/snapshots/([0-9a-f]{40})/", "\0".join(_downloads(entry))))
