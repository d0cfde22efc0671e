"""Everything outside a model's own plan that can change what is compiled."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

import flax
import jax
import jaxlib

import jaxinfer
from jaxinfer import machine, pallas_kernels
from jaxinfer.device import Device
from jaxinfer.storage import digest

_TRACED = ["decoding", "spec_decode", "layers", "models", "ops", "quant", "runtime"]


def fingerprint(device: Device) -> str:
    software = (sys.version_info[:2], jax.__version__, jaxlib.__version__, flax.__version__)
    flags = (os.environ.get("XLA_FLAGS"), jax.config.values["jax_enable_x64"])
    handles = device.handle, *(device.peers or [device.handle])
    target = (device.handle.client.platform_version, device.name, [handle.id for handle in handles])
    return digest(_code(), software, flags, target, machine.cpu_features())


def source_digest() -> str:
    """Of the Python that a worker runs, which is the same on any machine."""
    return digest([path.read_bytes() for path in _sources([*_TRACED, "checkpoint", "cluster"])])


def _sources(names: list[str]) -> list[Path]:
    root = Path(jaxinfer.__file__).parent
    folders = [*(root / name for name in names), Path(pallas_kernels.__file__).parent]
    return [path for folder in folders for path in sorted(folder.rglob("*.py"))]


@cache
def _code() -> bytes:
    code = hashlib.sha256()
    libraries = [path for folder in jaxinfer.__path__ for path in Path(folder).glob("*.ffi.so")]
    for path in [*_sources(_TRACED), *libraries]:
        code.update(path.read_bytes())
    return code.digest()
