"""A batch's output, which is also all that it needs to go on after a stop.

Each result's id is made from its model and its request, so it shows which rows are done, and
whether the file is this batch's at all. Lines are only ever appended, and each with one write.
"""

import fcntl
import os
import stat
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from jaxinfer.errors import ConfigError, ResourceError
from jaxinfer.platform.storage import writing_whole
from jaxinfer.serve.batch.requests import Mistake, Row, lines_of

_PREFIX, _MODEL_DIGITS = "batch_req_", 8
_OPENING = f'{{"id":"{_PREFIX}'.encode()
_SYNC_SECONDS = 5  # of work, that a power cut may take


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: dict[str, Any] | None


class ResultFile:
    def __init__(self, path: Path, model: str, held: ExitStack) -> None:
        """`model` is a digest. Until `held` closes, no other process may have the file."""
        self.path, self._prefix, self._held = path, _PREFIX + model[:_MODEL_DIGITS], held
        self.done, self.failed = set[str](), 0  # the rows' keys, and how many have errors
        self.first_error = ""
        self._synced = time.monotonic()
        with self._writing():
            self._file = self._locked()

    def resume(self, keys: Container[str], *, retries: bool) -> None:
        """It changes nothing unless each line is a result for one of these rows.

        `retries` removes the errors, whatever their requests were.
        """
        dropped, torn, is_ended = set[int](), 0, True
        with self._writing():
            for number, line in lines_of(self._file, self.path):
                result, is_ended = _read(line), line.endswith(b"\n")
                if result is None and not is_ended and _is_torn(line):
                    torn, is_ended = len(line), True
                elif result is None or not result.id.startswith(_PREFIX):
                    raise self._foreign(number, "is not a result of jaxinfer batch")
                elif retries and result.error:
                    dropped.add(number)
                else:
                    self._note(self._key_of(result, number, keys), result)
            if torn:
                self._file.truncate(self._file.seek(0, os.SEEK_END) - torn)
            if not is_ended:  # as an editor may save it
                os.write(self._file.fileno(), b"\n")
            if dropped:
                self._rewrite(without=dropped)

    def add(self, row: Row, response: Response | None, mistake: Mistake | None) -> None:
        error = mistake and mistake._asdict() | {"line": row.line}
        result = _Result(self._prefix + row.key, row.custom_id, response, error or None)
        rest, descriptor = memoryview(msgspec.json.encode(result) + b"\n"), self._file.fileno()
        with self._writing():
            size = os.fstat(descriptor).st_size
            try:
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            except OSError:
                with suppress(OSError):  # or else the next run removes it
                    os.ftruncate(descriptor, size)
                raise
        self._note(row.key, result)
        if time.monotonic() - self._synced >= _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _note(self, key: str, result: _Result) -> None:
        self.done.add(key)
        if error := result.error:
            self.failed += 1
            self.first_error = (
                self.first_error or f"line {error.get('line')}: {error.get('message')}"
            )

    def _key_of(self, result: _Result, number: int, keys: Container[str]) -> str:
        retrying = ", or pass --retry-errors to drop the errors" * bool(result.error)
        if not result.id.startswith(self._prefix):
            raise self._foreign(number, "is from another model", retrying)
        if (key := result.id.removeprefix(self._prefix)) not in keys:
            what = f"answers a request that the input does not have ({result.custom_id!r:.200})"
            raise self._foreign(number, what, retrying)
        return key

    def _foreign(self, number: int, what: str, advice: str = "") -> ConfigError:
        return ConfigError(
            f"line {number} of {self.path} {what}, so that file is left as it is: "
            f"name another for the results{advice}"
        )

    def _rewrite(self, without: Container[int]) -> None:
        with writing_whole(self.path.resolve(), 0o600) as file:
            os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            file.writelines(its for n, its in lines_of(self._file, self.path) if n not in without)
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._file = self._locked()
        if os.fstat(self._file.fileno()).st_size != size:
            raise self._in_use()

    def _locked(self) -> BinaryIO:
        if self.path == Path("-") or (self.path.exists() and not self.path.is_file()):
            raise ConfigError(f"the results need a regular file, which {self.path} is not")
        file = self._held.enter_context(self.path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._in_use() from None
        except OSError:
            pass  # the file system has no locks
        if not os.path.samestat(os.fstat(file.fileno()), self.path.stat()):  # it was rewritten
            raise self._in_use()
        return file

    def _in_use(self) -> ConfigError:
        return ConfigError(f"another process is writing {self.path}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = f". It has {len(self.done)} results, and the same command goes on from there"
            message = f"cannot write {self.path}: {error.strerror}"
            raise ResourceError(message + kept * bool(self.done)) from None


def _read(line: bytes) -> _Result | None:
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(line, type=_Result)
    return None


def _is_torn(line: bytes) -> bool:
    """After a power cut, some file systems have zeros for what they had yet to write."""
    return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])
