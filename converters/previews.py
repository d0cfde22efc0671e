"""Reading a model on the hub without downloading its weights.

The readers get a folder in which an empty file stands in for each file of weights. What they read
of it, which is its header and a few small tensors, comes from the hub.
"""

import io
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from jaxinfer.config.hub_ids import HubId
from jaxinfer.converters import hub
from jaxinfer.converters.files import STAND_INS
from jaxinfer.converters.watching import trust
from jaxinfer.errors import Error, OutOfReach

_BLOCK_BYTES, _GGUF_BLOCK_BYTES = 2**16, 2**20  # a GGUF's header has the whole vocabulary

_current = ContextVar["Preview | None"]("preview", default=None)
current = _current.get


class Preview:
    def __init__(self, root: Path, requests: float) -> None:
        self._root, self._requests = root, requests
        self._fetch = lru_cache(256)(self._request)
        self.failure: OutOfReach | None = None  # which a reader may take for a fault of the model

    def stand_in(self, name: str, weights: hub.Files) -> Path:
        """For the folder of its repository, with all that has been downloaded."""
        snapshot = hub.snapshot_of(name)
        trust(self._root)
        folder = self._root / HubId.parse(name).repository
        here = (path.relative_to(snapshot) for path in snapshot.rglob("*") if path.is_file())
        for path in {*weights, *map(PurePosixPath, here)}:
            if (local := folder / path).exists():
                continue
            local.parent.mkdir(parents=True, exist_ok=True)
            if path not in weights:
                local.symlink_to(snapshot / path)
                continue
            local.touch()
            os.truncate(local, weights[path])
            self._requests += 2
            STAND_INS[local] = partial(self._open, name, path, weights[path], snapshot)
        return folder

    def named(self, message: str) -> str:
        """With the names that the files have on the hub."""
        return message.replace(f"{self._root}/", "")

    def _open(self, name: str, path: PurePosixPath, size: int, snapshot: Path) -> BinaryIO:
        if (snapshot / path).exists():
            return (snapshot / path).open("rb")
        block = _GGUF_BLOCK_BYTES if path.suffix.lower() == ".gguf" else _BLOCK_BYTES
        return io.BufferedReader(_Remote(partial(self._fetch, name, path), size, block))

    def _request(self, name: str, path: PurePosixPath, start: int, stop: int) -> bytes:
        self._requests -= 1
        try:
            if self._requests < 0:
                raise OutOfReach(f"{name} takes too many requests to read on the hub")
            return hub.read_range(name, path, start, stop)
        except OutOfReach as error:
            self.failure = error
            raise


@contextmanager
def previewing(most_requests: float = math.inf) -> Iterator[Preview]:
    """Within it no weights are downloaded. Each file is allowed two requests more."""
    with tempfile.TemporaryDirectory() as temporary, hub.one_revision():
        token = _current.set(preview := Preview(root := Path(temporary), most_requests))
        try:
            yield preview
            if preview.failure:
                raise preview.failure
        except Error as error:
            error.args = (preview.named(str(error)),)
            raise preview.failure or error from None
        finally:
            _current.reset(token)
            for path in [path for path in list(STAND_INS) if root in path.parents]:
                del STAND_INS[path]


class _Remote(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int, block: int) -> None:
        self._fetch, self._size, self._block, self._at = fetch, size, block, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        """Whole blocks, so that the next small read finds its bytes among those fetched."""
        if (at := self._at) >= self._size:
            return 0
        start, blocks = at - at % self._block, max(1, len(buffer) // self._block)
        fetched = self._fetch(start, min(start + blocks * self._block, self._size))
        data = memoryview(fetched)[at - start :][: len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
