"""Writing and reading Orbax trees of `{tensor: {part: array}}`."""

import errno
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax

Tree = dict[str, dict[str, Any]]

_CHUNK_BYTES = 2**18  # the least that a rank can read of an array


def save_tree(path: Path, tree: Tree) -> None:
    import orbax.checkpoint as ocp  # slow to import, and not every command needs it

    chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with _failing_quietly():
        _checkpointer().save(path, args=ocp.args.PyTreeSave(tree, save_args=chunked))


def restore_tree(path: Path) -> Tree:
    return _checkpointer().restore(path)


def open_array(path: Path, tensor: str, part: str) -> Any:
    """Left on disk. Indexing it and then calling `np.asarray` reads just those chunks.

    Orbax itself can restore only even cuts, and would wait for every other process to do so.
    """
    import tensorstore

    driver, store = _store(path, path.stat().st_ino)
    return tensorstore.open({"driver": driver}, kvstore=store / f"{tensor}.{part}/").result()


@lru_cache(maxsize=4)
def _store(path: Path, inode: int) -> tuple[str, Any]:
    import tensorstore

    is_zarr3 = json.loads((path / "_METADATA").read_bytes()).get("use_zarr3")
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    return "zarr3" if is_zarr3 else "zarr", tensorstore.KvStore.open(spec).result()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))


@contextmanager
def _failing_quietly() -> Iterator[None]:
    """A failed write as one OSError. Orbax and tensorstore would print a traceback an array."""
    orbax_log, report = logging.getLogger("absl"), sys.unraisablehook

    def report_others(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    was_disabled, orbax_log.disabled, sys.unraisablehook = orbax_log.disabled, True, report_others
    try:
        yield
        sys.unraisablehook = report  # after a failure it stays, as writes are still ending
    except ValueError as error:
        raise OSError(cause_of(error)) from None
    finally:
        orbax_log.disabled = was_disabled


def cause_of(error: BaseException) -> str:
    """tensorstore's messages run to pages."""
    while error.__cause__:
        error = error.__cause__
    text = str(error)
    for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(number) in text:
            return os.strerror(number)
    return text.partition(" [")[0][:300]
