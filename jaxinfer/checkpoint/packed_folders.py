"""Where the cache keeps the packed weights of each checkpoint."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxinfer.platform.storage import cache_folder, cache_root, digest, write_whole

_OWNER = "checkpoint"  # a file with its path


def folder_for(checkpoint: Path) -> Path:
    return cache_root() / "packed" / digest(_real(checkpoint))


def make_folder_for(checkpoint: Path) -> None:
    cache_folder("packed")
    (folder := folder_for(checkpoint)).mkdir(mode=0o700, exist_ok=True)
    write_whole(folder / _OWNER, _real(checkpoint))


def packed_files(folder: Path) -> list[Path]:
    """Each is named `{layout}-{rank}`."""
    return sorted(folder.glob("[0-9a-f]" * 32 + "-*"))


def packed_checkpoints() -> Iterator[Path]:
    """Those that have a folder, whether or not they still exist."""
    for owner in sorted(cache_root().glob(f"packed/*/{_OWNER}")):
        with suppress(OSError):
            if folder_for(checkpoint := Path(os.fsdecode(owner.read_bytes()))) == owner.parent:
                yield checkpoint


def _real(checkpoint: Path) -> bytes:
    return os.fsencode(os.path.realpath(checkpoint))
