"""Writing and reading Orbax trees of `{tensor: {part: array}}`."""

import errno
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import msgspec

from jaxinfer.errors import OutOfReach

Tree = dict[str, dict[str, Any]]

_CHUNK_BYTES = 2**18  # the least that a rank can read of an array


class _Metadata(msgspec.Struct):
    use_zarr3: bool = False


def save_tree(path: Path, tree: Tree) -> None:
    import orbax.checkpoint as ocp  # slow to import, and only a conversion needs it

    chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    path.parent.mkdir(exist_ok=True)
    what = ocp.args.PyTreeSave(tree, save_args=chunked)
    # On a thread, so that Ctrl-C waits for Orbax's writes before their folder is removed.
    with _plainly_named(path.parent) as home, _failing_quietly(), ThreadPoolExecutor(1) as thread:
        thread.submit(checkpointer.save, home / path.name, args=what).result()


def save_plain(folder: Path, tree: dict[str, Any]) -> None:
    """Into an empty folder, as `StandardCheckpointer` saves and restores."""
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
    with _plainly_named(folder) as home, _failing_quietly(), ThreadPoolExecutor(1) as thread:
        thread.submit(checkpointer.save, home / "tree", tree).result()
    for path in list((folder / "tree").iterdir()):  # Orbax must make its own folder
        path.rename(folder / path.name)
    (folder / "tree").rmdir()


@contextmanager
def open_tree(path: Path) -> Iterator[Callable[[str], Any]]:
    """Opens arrays by `{tensor}.{part}`. Indexing one and calling `np.asarray` reads those chunks.

    Orbax itself can restore only even cuts, and would wait for every other process to do so.
    """
    import tensorstore

    metadata = msgspec.json.decode((path / "_METADATA").read_bytes(), type=_Metadata)
    driver = {"driver": "zarr3" if metadata.use_zarr3 else "zarr"}
    if not (path / "manifest.ocdbt").exists():  # under brackets, Orbax leaves it unmerged
        path /= "ocdbt.process_0"
    with _plainly_named(path) as home:
        spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{home}/"}}
        store = tensorstore.KvStore.open(spec).result()
        yield lambda key: tensorstore.open(driver, kvstore=store / f"{key}/").result()


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax takes brackets for a pattern, and tensorstore refuses or rewrites some other names."""
    if re.fullmatch(r"(/\.?[\w +@-]+(\.[^\W_][\w +@-]*)*)+", str(folder)):
        yield folder
        return
    with ExitStack() as cleanup:
        try:
            link = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "folder"
            link.symlink_to(folder.absolute())
        except OSError as error:
            raise OutOfReach(f"the name of {folder} needs a temporary link: {error}") from None
        yield link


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
