"""The device that programs are compiled for: one that is here, or one that is only described."""

import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from jaxinfer import machine
from jaxinfer.errors import ConfigError

log = logging.getLogger(__name__)

_TARGETS = Path(__file__).with_name("targets")
# JAX's share of a GPU, by its new name and its old one. Setting both is an error.
_FRACTION_NAMES, _DEFAULT_FRACTION = (
    ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"],
    0.75,
)


@dataclass(frozen=True)
class Device:
    handle: Any  # JAX's own
    platform: str
    name: str
    memory: int  # in total, not what happens to be free
    compute_capability: str = ""
    multiprocessors: int = 0
    is_present: bool = True

    @property
    def sharding(self) -> jax.sharding.Sharding:
        make = getattr(jax.sharding, "make_single_device_sharding", None)  # since jax 0.11
        return (make or jax.sharding.SingleDeviceSharding)(self.handle)


def find_device(index: int) -> Device:
    _limit_allocator(_budget())
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX found no device: {error}") from None
    if index >= len(devices):
        raise ConfigError(f"engine.device is {index}, but the last device is {len(devices) - 1}")
    handle = devices[index]
    if handle.platform == "cpu":
        if shutil.which("nvidia-smi") and not jax.config.values["jax_platforms"]:
            log.warning("Running on the CPU. For an NVIDIA GPU, install jaxinfer's cuda12 extra.")
        return Device(handle, "cpu", machine.cpu_name(), machine.total_memory())
    if not (limit := (handle.memory_stats() or {}).get("bytes_limit") or _budget()):
        raise ConfigError(
            f"JAX does not report the memory of {handle}: set JAXINFER_VRAM_BUDGET_MIB"
        )
    return Device(
        handle,
        handle.platform,
        handle.device_kind,
        min(limit, _budget() or limit),
        getattr(handle, "compute_capability", ""),
        getattr(handle, "core_count", 0),
    )


def describe_target(name: str) -> Device:
    """A GPU that can be compiled for, but that runs nothing."""
    known = {path.stem: path for path in _TARGETS.glob("*.txtpb")}
    if name.lower() not in known:
        raise ConfigError(f"the target {name!r} is unknown; jaxinfer knows {', '.join(known)}")
    text = known[name.lower()].read_text()
    figures = dict(re.findall(r'(\w+): "?([^"\n]+?)"?(?= \w+:| }|$)', text, re.MULTILINE))
    capability = re.findall(r"cuda_compute_capability { major: (\d+)", text)[0] + ".0"
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real GPU
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=text
        )
    except (RuntimeError, NotImplementedError, KeyError):
        raise ConfigError(
            f"compiling for {name} needs JAX's CUDA plugin: install jaxinfer's cuda12 extra"
        ) from None
    memory = int(figures["device_memory_size"])
    memory = min(memory, _budget() or int(memory * float(_fraction() or _DEFAULT_FRACTION)))
    cores = int(figures["core_count"])
    return Device(topology.devices[0], "gpu", figures["name"], memory, capability, cores, False)


def _budget() -> int | None:
    text = os.environ.get("JAXINFER_VRAM_BUDGET_MIB", "").strip()
    if text and not (text.isascii() and text.isdigit() and int(text)):
        raise ConfigError(f"JAXINFER_VRAM_BUDGET_MIB is {text!r}, not a positive whole number")
    return int(text) * 2**20 if text else None


def _fraction() -> str | None:
    return next(filter(None, map(os.environ.get, _FRACTION_NAMES)), None)


def _limit_allocator(budget: int | None) -> None:
    """JAX takes a fraction of the GPU when it starts, so that must be set before it does."""
    if budget and not _fraction():
        query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
        with suppress(OSError, ValueError):  # the plan keeps to the budget regardless
            sizes = subprocess.run(query, capture_output=True, text=True).stdout.split()
            os.environ[_FRACTION_NAMES[0]] = str(min(0.95, budget / 2**20 / max(map(int, sizes))))
