"""From settings to a running engine, on this process's devices or on workers."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from msgspec import structs

from jaxinfer.config import Settings
from jaxinfer.distributed.topology import Topology, topology_of
from jaxinfer.engine.attention_groups import AttentionGroups
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.loop import Loop
from jaxinfer.errors import ConfigError
from jaxinfer.loader.schedulers import open_disk, router_for, schedulers_for
from jaxinfer.loader.stored_plans import stored_plan
from jaxinfer.loader.validation import with_adapters
from jaxinfer.platform import machine
from jaxinfer.platform.device import Device, find_replicas, provide_devices
from jaxinfer.runtime.executor import Executor
from jaxinfer.spec_decode.runner import runner_for
from jaxinfer.spec_decode.speculator import speculator_for

log = logging.getLogger(__name__)

_ROW_OBJECTS = 64  # well above what Python makes for each row of the steps in flight


def needs_workers(topology: Topology) -> bool:
    """Also for ranks on a CPU, if it is too late to ask JAX for more devices."""
    devices = 1 + max(place.device for place in topology.places)
    return bool(topology.nodes) or (len(topology.places) > 1 and not provide_devices(devices))


def devices_for(topology: Topology) -> list[Device]:
    """One for each replica."""
    return find_replicas([[topology.places[n].device for n in r] for r in topology.replicas])


class Deployment:
    """In two parts, so that a mistake about the model can be found before it is loaded."""

    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        self._settings, self._compile_all = settings, compile_all
        self._topology = topology = topology_of(settings)
        self._closing, self._workers = ExitStack(), None
        self.close: Callable[[], None] = self._closing.close
        if needs_workers(topology):
            from jaxinfer.distributed.coordinator import gather
            from jaxinfer.loader.planning import LOADER

            if settings.context_cache.disk_capacity:
                raise ConfigError(
                    "context_cache.disk_capacity needs all ranks in this process, "
                    "and these need workers"
                )
            if settings.adapters:  # which only this node can read
                settings = structs.replace(settings, engine=with_adapters(settings))
            self._workers, self.plan = gather(settings, topology, LOADER, compile_all=compile_all)
            self._closing.callback(self._workers.close)
        else:
            self._devices = devices_for(topology)
            self.plan = stored_plan(settings, self._devices[0])
            log.info("%s", self.plan.describe())

    def start(self) -> Engine:
        settings, plan = self._settings, self.plan
        if disk := open_disk(settings, plan):
            self._closing.callback(disk.close)
        adp_groups = [
            AttentionGroups(schedulers_for(settings, plan, disk)) for _ in self._topology.replicas
        ]
        machine.collect_garbage_after(_ROW_OBJECTS * plan.buckets.max_rows * len(adp_groups))
        pairs = zip(self._replicas(), adp_groups, strict=True)
        loops = [Loop(executor, its_groups, speculator_for(plan)) for executor, its_groups in pairs]
        engine = Engine(loops, router_for(settings, plan), plan.lora_pool.slots, disk)
        self._closing.callback(engine.close)
        if workers := self._workers:

            def stop(reason: str) -> None:
                log.error("The engine has stopped: %s", reason)
                engine.stop(f"the engine has stopped: {reason}")

            self._closing.callback(
                workers.close
            )  # first, as the engine may be waiting for a worker
            workers.on_loss = stop
            if workers.ended:
                stop(workers.ended)
        return engine

    def _replicas(self) -> Sequence[Executor]:
        if self._workers:
            from jaxinfer.distributed.remote import Remote

            return [Remote(self._workers, ranks) for ranks in self._topology.replicas]
        timed = self._settings.observability.gpu_timing
        runners = (runner_for(replace(self.plan, device=its), timed=timed) for its in self._devices)
        return [runner.load(compile_all=self._compile_all) for runner in runners]
