"""Compiled programs on disk, so that a warm start neither traces nor compiles."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxinfer.platform import private_files
from jaxinfer.platform.device import Device
from jaxinfer.platform.fingerprint import fingerprint
from jaxinfer.platform.storage import cache_folder, digest


def _cpu_kernels() -> Any:
    from jaxinfer.cpu_kernels import library  # a GPU has no use for LLVM

    return library


class ExecutableCache:
    """Stored executables are pickles, so only files that nobody else can write are loaded."""

    def __init__(self, device: Device) -> None:
        self._devices = list(device.peers or [device.handle])
        self._folder = cache_folder("executables")
        self._key = fingerprint(device)
        self._is_cpu = device.platform == "cpu"

    def get(self, key: object, compile: Callable[[], Compiled]) -> Compiled:
        path = self._folder / digest(self._key, key)
        if (program := self._load(path)) is None:
            program = compile()
            self._store(path, program)
        return program

    def has(self, key: object) -> bool:
        return (self._folder / digest(self._key, key)).exists()

    def _load(self, path: Path) -> Compiled | None:
        if (payload := private_files.read(path)) is None:
            return None
        kernels, (code, inputs, outputs) = pickle.loads(payload)
        if not all(_cpu_kernels().register(name) for name in kernels):
            return None
        try:
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, self._devices[0].client, self._devices
            )
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            private_files.warn_unloaded(path, error)
            return None

    def _store(self, path: Path, program: Compiled) -> None:
        kernels = _cpu_kernels().store_handlers(program.as_text()) if self._is_cpu else []
        private_files.write(path, pickle.dumps((kernels, serialize_executable.serialize(program))))
