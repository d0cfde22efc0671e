"""The device that programs are compiled for: one that is here, or one that is only described."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxinfer.errors import ConfigError
from jaxinfer.platform import allocator, machine
from jaxinfer.platform.targets import find_target

log = logging.getLogger(__name__)

PINNED = "pinned_host"  # the kind of memory on the host that a GPU can read
ON_DEVICE = "device"

_PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds"
_EXTRAS = "jaxinfer's cuda13 extra, or cuda12 for a driver before 580 or a GPU before Turing"


class Kind(NamedTuple):
    """All that a plan's sizes depend on."""

    platform: str
    name: str
    memory: int
    compute_capability: str
    multiprocessors: int


@dataclass(frozen=True)
class Device:
    handle: Any  # JAX's own
    platform: str
    name: str
    memory: int  # that a plan may use. Of a CPU, not what other processes leave free
    compute_capability: str = ""
    multiprocessors: int = 0
    is_present: bool = True
    peers: tuple[Any, ...] = ()  # the handles of all ranks of its replica
    is_shared: bool = False  # a GPU that the user's own program may want for more than this model

    @staticmethod
    def elsewhere(kind: Kind) -> "Device":
        return Device(None, *kind, is_present=False)

    @property
    def kind(self) -> Kind:
        return Kind(*(getattr(self, name) for name in Kind._fields))

    @property
    def capability(self) -> tuple[int, int]:
        """CUDA's, which is (0, 0) for any other device."""
        found = re.fullmatch(r"(\d+)\.(\d+)\w?", self.compute_capability)
        return (int(found[1]), int(found[2])) if found else (0, 0)

    @property
    def ranks_here(self) -> int:
        """Those of its replica that this process has."""
        return sum(peer.process_index == self.handle.process_index for peer in self.peers) or 1

    @property
    def sharding(self) -> jax.sharding.Sharding:
        return sharding_on(self.handle)


def sharding_on(handle: Any, memory: str | None = None) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # since jax 0.11
    return (make or jax.sharding.SingleDeviceSharding)(handle, memory_kind=memory)


def provide_devices(count: int) -> bool:
    """A CPU is as many devices as JAX is asked for before it starts. False if it is too few."""
    if not allocator.is_jax_running():
        flags = os.environ.get("XLA_FLAGS", "")
        if _PATIENCE not in flags:  # XLA would abort the process after a stage has waited for 40 s
            os.environ["XLA_FLAGS"] = f"{flags} {_PATIENCE}=86400".strip()
        if (
            jax.config.values["jax_num_cpu_devices"] < count
            and "platform_device_count" not in flags
        ):
            jax.config.update("jax_num_cpu_devices", count)
    return len(devices := _local_devices()) >= count or devices[0].platform != "cpu"


def find_replicas(indices: Sequence[Sequence[int]]) -> list[Device]:
    """From the devices of each one's ranks. All are taken to be as small as the smallest."""
    found = [[find_device(n, sum(map(len, indices))) for n in ranks] for ranks in indices]
    if len(names := {device.name for ranks in found for device in ranks}) > 1:
        raise ConfigError(f"all ranks need one kind of device, not {' and '.join(sorted(names))}")
    memory = min(device.memory for ranks in found for device in ranks)
    return [replace(its[0], memory=memory, peers=tuple(d.handle for d in its)) for its in found]


def _local_devices() -> list[Any]:
    allocator.configure()
    try:
        return jax.local_devices()
    except RuntimeError as error:
        raise ConfigError(f"JAX found no device: {error}") from None


def find_device(index: int, neighbours: int = 1) -> Device:
    """On a CPU, so many ranks share the memory."""
    if index >= len(devices := _local_devices()):
        asking = "engine.device is" if neighbours == 1 else "[distributed] needs device"
        raise ConfigError(f"{asking} {index}, but the last device is {len(devices) - 1}")
    handle = devices[index]
    if handle.platform == "cpu":
        if shutil.which("nvidia-smi") and not jax.config.values["jax_platforms"]:
            log.warning("Running on the CPU. For an NVIDIA GPU, install %s.", _EXTRAS)
        return Device(handle, "cpu", machine.cpu_name(), allocator.host_memory() // neighbours)
    return Device(
        handle,
        handle.platform,
        handle.device_kind,
        allocator.available_memory(handle),
        getattr(handle, "compute_capability", ""),
        getattr(handle, "core_count", 0),
        is_shared=not allocator.is_owner(),
    )


def describe_target(name: str, count: int = 1) -> Device:
    """So many GPUs in one machine, as a command has them. They can be compiled for, but not run."""
    target = find_target(name)
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a real GPU
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", topology=f"1x1x{count}", target_config=target.for_xla()
        )
    except (RuntimeError, NotImplementedError, KeyError):
        raise ConfigError(
            f"compiling for {name} needs JAX's CUDA plugin: "
            "install jaxinfer's cuda13 or cuda12 extra"
        ) from None
    memory, peers = allocator.command_memory(target), tuple(topology.devices)
    capability, cores = ".".join(map(str, target.capability)), target.multiprocessors
    return Device(peers[0], "gpu", target.name, memory, capability, cores, False, peers)


def lowering_for(device: Device) -> AbstractContextManager[Any]:
    """Mosaic takes its architecture from JAX's default device, and assumes Hopper for a CPU."""
    if device.platform != "gpu":
        return nullcontext()
    if device.is_present:
        return jax.default_device(device.handle)
    if device.capability == (9, 0) or jax.__version_info__ < (0, 12):
        return nullcontext()
    from unittest import mock  # it has no public way to be told

    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: device.capability)


@contextmanager
def own_semantics() -> Iterator[None]:
    """For this thread, JAX's defaults, whatever the program around us has chosen for itself."""
    with (
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield
