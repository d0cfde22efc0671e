"""Everything outside a model's own plan that can change what is compiled."""

import hashlib
import os
import sys
from functools import cache
from importlib import resources
from importlib.metadata import version
from pathlib import Path

import jax
import jaxlib

import jaxinfer
from jaxinfer.platform import machine
from jaxinfer.platform.device import Device
from jaxinfer.platform.storage import digest

_BESIDE = ("converters", "pallas_kernels", "serve")  # the package, in a checkout


def fingerprint(device: Device) -> str:
    flags = os.environ.get("XLA_FLAGS")
    handles = device.handle, *(device.peers or [device.handle])
    target = (device.handle.client.platform_version, device.name, [handle.id for handle in handles])
    return digest(source_digest(), _installation(), flags, target)


@cache
def _installation() -> object:
    software = sys.version_info[:2], jax.__version__, jaxlib.__version__, version("flax")
    return software, machine.cpu_features()


@cache
def source_digest() -> str:
    """Of all the Python that could be traced, wherever it moves. It is the same on any machine."""
    root, kernels = Path(jaxinfer.__file__).parent, resources.files("jaxinfer.pallas_kernels")
    own = (path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in _BESIDE)
    paths = [*sorted(own), *sorted(Path(str(kernels)).glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
