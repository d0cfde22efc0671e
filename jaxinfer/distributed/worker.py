"""One rank in a process of its own, which does as node 0 says and ends when node 0 does."""

import logging
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar, cast

import jax
from msgspec import structs

from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Distributed, Settings
from jaxinfer.distributed import compatibility, jax_cluster
from jaxinfer.distributed import messages as m
from jaxinfer.distributed.compatibility import Loader
from jaxinfer.distributed.link import HEARTBEAT_SECONDS, Broken, Link
from jaxinfer.distributed.remote import has_unknown_drafts, metadata_in
from jaxinfer.distributed.topology import topology_of
from jaxinfer.errors import ConfigError, Error
from jaxinfer.ops.selection import Faults
from jaxinfer.platform import machine
from jaxinfer.platform.device import Device
from jaxinfer.platform.shortages import shortage_in
from jaxinfer.runtime.executor import Launched
from jaxinfer.runtime.mesh import Mesh
from jaxinfer.runtime.runner import Runner
from jaxinfer.spec_decode.runner import SpeculativeRunner, runner_for

log = logging.getLogger(__name__)

M = TypeVar("M", bound=m.Message)


_leaving = threading.Lock()  # the first reason is the true one


def leave(reason: str, telling: Link | None = None) -> NoReturn:
    """At once, as another thread may be waiting for a rank that is gone."""
    _leaving.acquire()
    try:
        if telling:
            telling.send(m.Fault(reason))
        print(f"error: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


class Worker:
    def __init__(self, settings: Settings, rank: int, key: str, loader: Loader) -> None:
        self._loader = loader
        self._settings, topology = settings, topology_of(settings)
        self._ranks, self._device = topology.ranks, topology.places[rank].device
        self._rank = rank % self._ranks.count  # in its replica
        self._inbox = queue.SimpleQueue[m.Message]()
        self._reports = queue.SimpleQueue[Callable[[], m.Message]]()
        self._link = Link(_connect(settings.distributed))
        self._host = self._link.socket.getsockname()[0]
        self._link.send(m.Hello(rank, key, compatibility.of_program(settings)))
        for work in (self._listen, self._beat, self._report):
            threading.Thread(target=self._guarded, args=[work], daemon=True).start()

    def run(self) -> NoReturn:
        self._guarded(self._work)
        os._exit(0)

    def _work(self) -> None:
        self._expect(m.Welcome)
        self._link.send(self._open())
        join = self._expect(m.Join)
        runner = self._load(self._join(join), join.neighbours)
        while not isinstance(message := self._inbox.get(), m.Stop):
            self._obey(runner, message)
        runner.wait()
        jax.distributed.shutdown()

    def _open(self) -> m.Opened:
        model, host = self._settings.model, self._host
        if is_checkpoint(path := Path(model.path)):  # it may be a copy of node 0's conversion
            packing = None if read_checkpoint(path).is_packed else model.quantize
            model = structs.replace(model, overlay=None, mmproj="", quantize=packing)
        self._settings = structs.replace(self._settings, model=model)
        with jax_cluster.apart():
            checkpoints = compatibility.of_checkpoints(self._loader.open(self._settings))
        with machine.listen(host, 0) as probe:
            address = machine.host_and_port(probe, host)
        return m.Opened(checkpoints, machine.identity(), address)

    def _join(self, join: m.Join) -> Device:
        place = self._ranks.count, self._rank, self._device
        jax_cluster.join(join.address, *place, self._settings.distributed)
        Mesh(device := jax_cluster.own_device(self._host, join.neighbours), self._ranks).greet()
        self._link.send(m.Joined(device.kind))
        return device

    def _load(self, device: Device, neighbours: int) -> Runner:
        load, engine = self._expect(m.Load), self._settings.engine
        share = max(1, machine.usable_cores() // neighbours) if device.platform == "cpu" else None
        engine = structs.replace(
            engine,
            threads=engine.threads or (share if engine.kernels != "reference" else None),
            max_adapters=load.max_adapters,
            max_adapter_rank=load.max_adapter_rank,
        )
        settings = structs.replace(self._settings, engine=engine, adapters={})
        plan = self._loader.plan(
            settings, device=replace(device, memory=load.memory), agree=self._agree
        )
        timed = settings.observability.gpu_timing and not self._rank
        runner = runner_for(plan, timed=timed).load(compile_all=load.compile_all)
        self._link.send(m.Loaded(compatibility.of_plan(plan), plan.kv.blocks, plan.max_context))
        log.info("%s", plan.describe())
        return runner

    def _agree(self, faults: Faults) -> Faults:
        self._link.send(m.Checked(dict(faults)))
        return self._expect(m.Checked).faults

    def _obey(self, runner: Runner, message: m.Message) -> None:
        match message:
            case m.Forward(chunks, copies):
                runner.forward(chunks, copies)
                if has_unknown_drafts(chunks) and not self._rank:
                    drafts = cast(SpeculativeRunner, runner).drafts()
                    self._reports.put(lambda: m.Drafted(drafts))
            case m.Sample():
                launched = runner.sample(metadata_in(message))
                if not self._rank:
                    self._reports.put(partial(_sampled, launched))
            case m.Commit(accepted):
                cast(SpeculativeRunner, runner).commit(accepted)
            case m.WriteAdapter(slot, weights):
                runner.write_adapter(slot, weights)

    def _expect(self, kind: type[M]) -> M:
        if not isinstance(message := self._inbox.get(), kind):
            leave(f"node 0 has sent {type(message).__name__} in place of {kind.__name__}")
        return message

    def _listen(self) -> None:
        try:
            while not isinstance(message := self._link.receive(), m.Fault):
                self._inbox.put(message)
            leave(message.reason)
        except Broken as fault:
            leave(f"node 0 {fault}")

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._link.send(m.Heartbeat())

    def _report(self) -> None:
        """Waits for each step here, so that the next can be launched meanwhile."""
        while True:
            self._link.send(self._reports.get()())

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log.debug("A rank has failed", exc_info=True)
            reason = shortage_in(error) or (str(error) if isinstance(error, Error) else repr(error))
            leave(reason, self._link)


def _sampled(launched: Launched) -> m.Sampled:
    return m.Sampled(list(launched.results()))


def _connect(settings: Distributed) -> socket.socket:
    """Node 0 may not be listening yet."""
    host, port = settings.control_host or "127.0.0.1", settings.control_port
    deadline = time.monotonic() + settings.connect_timeout / 1000
    while True:
        try:
            connection = socket.create_connection((host, port), max(1, deadline - time.monotonic()))
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"cannot reach node 0 at {host}:{port} within distributed.connect_timeout: "
                    f"{error}"
                ) from None
            time.sleep(0.2)
        else:
            connection.settimeout(None)
            return connection
