"""The commit of a hub id whose conversion was evicted. It is made again from the same one."""

import re
from contextlib import suppress
from pathlib import Path

from jaxinfer.config.hub_ids import HubId
from jaxinfer.platform.storage import cache_folder, cache_root, digest, write_whole


def pinned(name: str) -> str | None:
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{40}", commit := _path(name).read_text()):
            return commit
    return None


def pin(name: str, commit: str) -> None:
    cache_folder("names")
    write_whole(_path(name), commit.encode())


def unpin(name: str) -> None:
    with suppress(OSError):
        _path(name).unlink()


def _path(name: str) -> Path:
    return cache_root() / "names" / digest("commit", HubId.parse(name))
