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

_TRACED = ["decoding", "drafters", "layers", "models", "ops", "quant", "runtime"]


def fingerprint(device: Device) -> str:
    software = (sys.version_info[:2], jax.__version__, jaxlib.__version__, flax.__version__)
    flags = (os.environ.get("XLA_FLAGS"), jax.config.values["jax_enable_x64"])
    target = (device.handle.client.platform_version, device.name, device.handle.id)
    return digest(_code(), software, flags, target, machine.cpu_features())


@cache
def _code() -> bytes:
    code, root = hashlib.sha256(), Path(jaxinfer.__file__).parent
    folders = [*(root / name for name in _TRACED), Path(pallas_kernels.__file__).parent]
    libraries = [path for folder in jaxinfer.__path__ for path in Path(folder).glob("*.ffi.so")]
    for path in [*(p for folder in folders for p in sorted(folder.rglob("*.py"))), *libraries]:
        code.update(path.read_bytes())
    return code.digest()
