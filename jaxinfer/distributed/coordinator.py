"""Bringing the workers from their start to a loaded model.

Node 0's own process is no rank, so it never waits in a collective and can always report a loss.
"""

import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from jaxinfer.config.schema import Logging, Model, Node, Settings
from jaxinfer.distributed import compatibility
from jaxinfer.distributed.compatibility import Loader
from jaxinfer.distributed.messages import Checked, Join, Joined, Load, Loaded, Opened, Orders
from jaxinfer.distributed.topology import EXTERNAL, Topology
from jaxinfer.distributed.worker_group import WorkerGroup
from jaxinfer.errors import ConfigError, EngineStopped
from jaxinfer.platform.device import Device
from jaxinfer.runtime.plan import Plan

log = logging.getLogger(__name__)


def gather(
    settings: Settings, topology: Topology, loader: Loader, *, compile_all: bool
) -> tuple[WorkerGroup, Plan]:
    """The plan is for scheduling by: it has the workers' sizes, and no device."""
    is_open = any(node.worker == EXTERNAL for node in topology.nodes.values())
    key = os.environ.get("JAXINFER_CLUSTER_KEY", "") if is_open else secrets.token_hex(16)
    if not key:
        raise ConfigError(
            "anyone could join as an external worker, and read prompts: "
            "set JAXINFER_CLUSTER_KEY to the same secret here and for each worker"
        )
    workers = WorkerGroup(settings.distributed, topology, key, compatibility.of_program(settings))
    try:
        # This converts once, for all workers on this machine.
        checkpoints = compatibility.of_checkpoints(loader.open(settings))
        log.info("Waiting for %d ranks at %s:%d", len(topology.places), workers.host, workers.port)
        for rank in range(len(topology.places)):
            if topology.node_of(rank).worker != EXTERNAL:
                workers.start(rank, Orders(_settings_for(settings, topology, rank, workers), key))
        workers.await_all()
        _join(workers, topology, checkpoints)
        return workers, _load(workers, topology, settings, loader, compile_all)
    except BaseException as error:
        workers.abandon(str(error) or "node 0 was interrupted")
        if isinstance(error, EngineStopped):
            raise ConfigError(str(error)) from None
        raise


def _settings_for(
    settings: Settings, topology: Topology, rank: int, workers: WorkerGroup
) -> Settings:
    """No more than a worker needs, and so no secret."""
    model, node = settings.model, topology.node_of(rank)
    nodes = [topology.node_of(place.rank) for place in topology.places]
    distributed = structs.replace(
        settings.distributed,
        coordinator_node=node.id,
        control_host=settings.distributed.control_host or workers.host,
        control_port=workers.port,
        nodes=tuple({n.id: Node(n.id) for n in nodes}.values()),
        ranks=tuple(topology.places),
    )
    return Settings(
        Model(
            node.artifact or model.path,
            vision=model.vision,
            audio=model.audio,
            mmproj=model.mmproj,
            random_weights=model.random_weights,
            quantize=model.quantize,
            overlay=model.overlay,
        ),
        engine=structs.replace(settings.engine, device=0),
        speculative=settings.speculative,
        vision=settings.vision,
        logging=Logging("debug" if log.isEnabledFor(logging.DEBUG) else "info"),
        distributed=distributed,
        observability=settings.observability,
    )


def _join(workers: WorkerGroup, topology: Topology, checkpoints: Mapping[str, str]) -> None:
    """Each replica is a JAX cluster of its own."""
    opened = [workers.expect(rank, Opened) for rank in range(len(topology.places))]
    _check_alike(workers.name, [each.facts for each in opened], checkpoints, "node 0")
    machines = Counter(each.host for each in opened)
    for replica in topology.replicas:
        for rank in replica:
            workers.tell([rank], Join(opened[replica[0]].address, machines[opened[rank].host]))


def _load(
    workers: WorkerGroup, topology: Topology, settings: Settings, loader: Loader, compile_all: bool
) -> Plan:
    ranks = range(len(topology.places))
    engine = settings.engine
    kinds = (joined.device for joined in workers.from_all(Joined, "reach the other ranks"))
    least = min(kinds, key=lambda kind: kind.memory)
    workers.tell(
        ranks, Load(least.memory, engine.max_adapters, engine.max_adapter_rank, compile_all)
    )
    found = (workers.expect(rank, Checked).faults.items() for rank in ranks)
    faults = {name: reason for its in found for name, reason in its}
    workers.tell(ranks, Checked(faults))
    loaded = [workers.expect(rank, Loaded) for rank in ranks]
    _check_alike(workers.name, [each.facts for each in loaded], loaded[0].facts, "rank 0")
    plan = loader.plan(settings, device=Device.elsewhere(least), agree=lambda _: faults)
    return replace(
        plan, kv=replace(plan.kv, blocks=loaded[0].blocks), max_context=loaded[0].max_context
    )


def _check_alike(
    name: Callable[[int], str], all: Sequence[Mapping[str, str]], ours: Mapping[str, str], who: str
) -> None:
    for rank, theirs in enumerate(all):
        if difference := compatibility.difference(theirs, ours, who):
            raise ConfigError(f"{name(rank)} is refused: {difference}")
