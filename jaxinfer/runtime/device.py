"""The device that programs are compiled for."""

import logging
import shutil
from dataclasses import dataclass
from typing import Any

import jax

from jaxinfer import machine
from jaxinfer.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    handle: Any  # JAX's own
    name: str
    memory: int  # in total, not what happens to be free

    @property
    def platform(self) -> str:
        return self.handle.platform

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return jax.sharding.SingleDeviceSharding(self.handle)


def find_device(index: int) -> Device:
    devices = jax.local_devices()
    if index >= len(devices):
        raise ConfigError(f"engine.device is {index}, but the last device is {len(devices) - 1}")
    handle = devices[index]
    if handle.platform != "cpu":
        return Device(handle, handle.device_kind, handle.memory_stats()["bytes_limit"])
    if shutil.which("nvidia-smi") and not jax.config.values["jax_platforms"]:
        log.warning("Running on the CPU. To use an NVIDIA GPU, install jaxinfer's cuda12 extra.")
    return Device(handle, machine.cpu_name(), machine.total_memory())
