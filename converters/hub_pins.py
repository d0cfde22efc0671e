"""The commit of a hub id whose conversion was evicted. It is made again from the same one."""

import re
from contextlib import suppress
from pathlib import Path

from jaxinfer.config.hub_ids import HubId
from jaxinfer.platform.storage import read_record, record_path, write_record


def pinned(name: str) -> str | None:
    return commit if re.fullmatch("[0-9a-f]{40}", commit := read_record(_path(name))) else None


def pin(name: str, commit: str) -> None:
    write_record(_path(name), commit)


def unpin(name: str) -> None:
    with suppress(OSError):
        _path(name).unlink()


def _path(name: str) -> Path:
    return record_path("commit", HubId.parse(name))
