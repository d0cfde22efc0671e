"""Compiled programs on disk, so that a warm start neither traces nor compiles."""

import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxinfer.platform.device import Device
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import cache_folder, digest, write_whole

log = logging.getLogger(__name__)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _payload(file: BinaryIO) -> bytes | None:
    checksum, payload = file.read(32), file.read()
    return payload if hashlib.sha256(payload).digest() == checksum else None


def is_executable(path: Path) -> bool:
    with path.open("rb") as file:
        return _payload(file) is not None


@cache  # once, not for each program
def _warn_unsaved(folder: Path, reason: str | None) -> None:
    log.warning("The next start will compile again, as %s cannot be written: %s", folder, reason)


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
                if (payload := _payload(file)) is None:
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
            write_whole(path, hashlib.sha256(payload).digest(), payload, mode=0o600)
        except OSError as error:
            _warn_unsaved(self._folder, error.strerror)
