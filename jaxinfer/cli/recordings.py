"""Many recordings at once: finding them, naming their transcripts, and going on past a bad one."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from jaxinfer.cli.output import show
from jaxinfer.errors import EngineStopped, Error, RequestError
from jaxinfer.platform.console import counting
from jaxinfer.platform.storage import write_whole

_AUDIO = "aac ac3 aif aiff amr au caf flac m4a m4b mka mp2 mp3 mpga oga ogg opus w64 wav wma"
_VIDEO = "3gp asf avi m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv"
_SUFFIXES = {f".{name}" for name in f"{_AUDIO} {_VIDEO}".split()}


class Recording(NamedTuple):
    path: Path
    target: Path


class Recordings:
    """Those that are `waiting` have a target of their own, which may be written."""

    def __init__(
        self, given: Sequence[Path], folder: Path | None, suffix: str, *, overwrites: bool
    ) -> None:
        self._overwrites, self._failures = overwrites, 0
        self._is_beside_bar = (
            sys.stdout.isatty() and sys.stderr.isatty()
        )  # which only stderr avoids
        found: dict[str, Recording] = {}  # so far, a target has its recording's own suffix
        for root in given:
            for path, within in self._files_in(root):
                its = Recording(path, folder / within if folder else path)
                found.setdefault(_place(path), its)
        stems = Counter(_place(its.target.with_suffix("")).casefold() for its in found.values())
        owners = {_place(its.path).casefold(): its.path for its in found.values()}
        self.waiting: list[Recording] = []
        for path, name in found.values():
            stem = (
                name if stems[_place(name.with_suffix("")).casefold()] > 1 else name.with_suffix("")
            )
            target = stem.with_name(stem.name + suffix)
            if other := owners.get(place := _place(target).casefold()):
                self._fail(path, f"{target} is taken by {other}")
            elif self._may_write(Recording(path, target)):
                self.waiting.append(Recording(path, target))
            owners.setdefault(place, path)

    def transcribe(self, text_of: Callable[[Path], str], threads: int, interval: float) -> None:
        """Their threads' requests share the model's batches. Only this one writes."""
        pool = ThreadPoolExecutor(threads, "jaxinfer-recordings")
        try:
            running = {pool.submit(text_of, its.path): its for its in self.waiting}
            with counting("files", len(running), 0, interval) as advance:
                for future in as_completed(running):
                    self._save(running.pop(future), future.result)
                    advance()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        if self._failures:
            raise RequestError(f"{self._failures} of the files failed")

    def _files_in(self, root: Path) -> Iterator[tuple[Path, Path]]:
        """Each with its path below the root. Hidden ones are left out, as `._a.wav` is no sound."""
        if not os.path.isdir(root):  # noqa: PTH112 (Path's raises for a name that is too long)
            if os.path.exists(root):  # noqa: PTH110
                yield root, Path(root.name)
            else:
                self._fail(root, "no such file or folder")
            return
        has_any = False
        for at, folders, names in os.walk(
            root, onerror=lambda e: self._fail(e.filename, e.strerror)
        ):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(at, name) for name in sorted(names) if not name.startswith(".")):
                if path.suffix.lower() in _SUFFIXES:
                    has_any = True
                    yield path, path.relative_to(root)
        if not has_any:
            self._fail(root, "the folder has no audio or video file")

    def _may_write(self, recording: Recording) -> bool:
        path, target = recording
        if os.path.lexists(target) and not self._overwrites:
            show(f"{path}: skipped, as {target} exists. --overwrite replaces it\n", sys.stderr)
            return False
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._fail(path, f"cannot create {target.parent}: {error.strerror}")
            return False
        if not (is_writable := os.access(target.parent, os.W_OK)):
            self._fail(path, f"cannot write in {target.parent}: name an --output-dir")
        return is_writable

    def _save(self, recording: Recording, text: Callable[[], str]) -> None:
        try:
            data = text().encode()
            if self._may_write(recording):  # the file may have come meanwhile
                write_whole(recording.target, data)
                show(f"{recording.target}\n", sys.stderr if self._is_beside_bar else sys.stdout)
        except EngineStopped:
            raise
        except Error as error:
            self._fail(recording.path, error)
        except OSError as error:
            self._fail(recording.path, f"cannot write {recording.target}: {error.strerror}")

    def _fail(self, path: object, reason: object) -> None:
        self._failures += 1
        show(f"error: {path}: {reason}\n", sys.stderr)


def holds_recordings(path: Path) -> bool:
    """Whether it is one, or a folder that is no model's."""
    if os.path.isdir(path):  # noqa: PTH112
        return not any(path.glob("*config.json")) and not (path / "manifest.json").exists()
    return path.suffix.lower() in _SUFFIXES


def _place(path: Path) -> str:
    """The same however its folder is reached."""
    return str(Path(os.path.realpath(path.parent), path.name))
