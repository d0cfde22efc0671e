"""Compiled programs on disk, so that a warm start neither traces nor compiles."""

import hashlib
import logging
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxinfer.device import Device
from jaxinfer.fingerprint import fingerprint
from jaxinfer.storage import cache_folder, digest

log = logging.getLogger(__name__)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


class ExecutableCache:
    """Stored executables are pickles, so only files that nobody else can write are loaded."""

    def __init__(self, device: Device) -> None:
        self._devices = list(device.peers or [device.handle])
        self._folder = cache_folder("executables")
        self._key = fingerprint(device)

    def get(self, key: object, compile: Callable[[], Compiled]) -> Compiled:
        path = self._folder / digest(self._key, key)
        if (program := self._load(path)) is None:
            program = compile()
            self._store(path, program)
        return program

    def _load(self, path: Path) -> Compiled | None:
        try:
            with path.open("rb") as file:
                if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                    raise ValueError("another user could have written it")
                checksum, payload = file.read(32), file.read()
            if hashlib.sha256(payload).digest() != checksum:
                raise ValueError("it is damaged")
            code, inputs, outputs = pickle.loads(payload)
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, self._devices[0].client, self._devices
            )
        except FileNotFoundError:
            return None
        except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:
            log.warning("Compiling instead of loading %s: %s", path, error)
            return None

    def _store(self, path: Path, program: Compiled) -> None:
        payload = pickle.dumps(serialize_executable.serialize(program))
        try:
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                partial = Path(scratch) / path.name
                partial.touch(0o600)
                partial.write_bytes(hashlib.sha256(payload).digest() + payload)
                partial.replace(path)
        except OSError as error:
            log.warning("The next start will compile again, as %s failed to save: %s", path, error)
