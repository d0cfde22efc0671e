"""Making this process one rank of a JAX cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.extend

from jaxinfer.config.schema import Distributed
from jaxinfer.platform.device import Device, find_device


@contextmanager
def apart() -> Iterator[None]:
    """For work that starts JAX, which must start anew to join the others."""
    platforms = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    yield
    jax.extend.backend.clear_backends()
    jax.config.update("jax_platforms", platforms)


def join(address: str, ranks: int, rank: int, device: int, settings: Distributed) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would catch SIGTERM
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        [device],
        cluster_detection_method="deactivate",
        initialization_timeout=1 + settings.connect_timeout // 1000,
        shutdown_timeout_seconds=1 + settings.shutdown_timeout // 1000,
        coordinator_bind_address=address,
    )


def own_device(host: str, neighbours: int) -> Device:
    """With the other ranks as its peers. On a CPU they reach it at `host`."""
    jax.extend.backend.register_backend_factory(
        "cpu", lambda: _cpu_client(host), priority=0, fail_quietly=False
    )
    device = find_device(0, neighbours)
    return replace(device, peers=tuple(sorted(jax.devices(), key=lambda d: d.process_index)))


def _cpu_client(host: str) -> Any:
    """JAX has no setting for it, and would use the host's name, which on Debian is a loopback."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client: Any = distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))
