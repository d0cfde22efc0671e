"""Cached files that hold code, and so are read only if nobody else could have written them."""

import hashlib
import logging
import os
from functools import cache
from pathlib import Path
from typing import BinaryIO

from jaxinfer.platform.storage import note_growth, note_use, write_whole

log = logging.getLogger(__name__)


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _payload(file: BinaryIO) -> bytes | None:
    checksum, payload = file.read(32), file.read()
    return payload if hashlib.sha256(payload).digest() == checksum else None


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return _payload(file) is not None


def warn_unloaded(path: Path, reason: object) -> None:
    log.warning("Compiling instead of loading %s: %s", path, reason)


def read(path: Path) -> bytes | None:
    """None if it is absent or, with a warning, cannot be trusted."""
    try:
        with path.open("rb") as file:
            if not (is_private(os.fstat(file.fileno())) and is_private(path.parent.stat())):
                raise ValueError("another user could have written it")
            if (payload := _payload(file)) is None:
                raise ValueError("it is damaged")
            note_use(path)
            return payload
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        warn_unloaded(path, error)
        return None


def write(path: Path, payload: bytes) -> None:
    try:
        write_whole(path, hashlib.sha256(payload).digest(), payload, mode=0o600)
        note_growth(len(payload))
    except OSError as error:
        _warn_unsaved(path.parent, error.strerror)


@cache  # once, not for each program
def _warn_unsaved(folder: Path, reason: str | None) -> None:
    log.warning("The next start will compile again, as %s cannot be written: %s", folder, reason)
