"""From `[distributed]` to the ranks of a replica, and the node and device of each."""

import re
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from jaxinfer.config.schema import Distributed, Node, Parallel, Rank, Settings
from jaxinfer.errors import ConfigError
from jaxinfer.layers.ranks import Ranks

EXTERNAL = "external"  # as a node's `worker`: something else starts it
MAX_RANKS = 256


@dataclass(frozen=True)
class Topology:
    ranks: Ranks  # of one replica
    places: list[Rank]  # of all ranks, replica by replica
    nodes: dict[int, Node]  # none if the ranks are this process's own devices

    @property
    def replicas(self) -> list[range]:
        size = self.ranks.count
        return [range(first, first + size) for first in range(0, len(self.places), size)]

    def node_of(self, rank: int) -> Node:
        return self.nodes.get(self.places[rank].node) or Node(self.places[rank].node)


def topology_of(settings: Settings) -> Topology:
    asked, first = settings.distributed, settings.engine.device
    ranks, nodes = _ranks(asked.parallel), _nodes(asked)
    if (count := ranks.count * asked.parallel.dp) > MAX_RANKS:
        raise ConfigError(f"distributed.parallel makes {count} ranks, and {MAX_RANKS} is the most")
    if first and asked.ranks:
        raise ConfigError("engine.device cannot be set beside distributed.ranks, which has devices")
    ids = list(nodes) or [asked.coordinator_node]
    homes = [ids[rank * len(ids) // count] for rank in range(count)]
    spread = (Rank(n, node, first + homes[:n].count(node)) for n, node in enumerate(homes))
    places = sorted(asked.ranks or spread, key=lambda place: place.rank)
    if [place.rank for place in places] != list(range(count)):
        raise ConfigError(
            f"distributed.parallel makes {count} rank{'s' * (count > 1)}, so distributed.ranks "
            f"must have each of 0 to {count - 1} once"
        )
    if stray := next((place for place in places if place.node not in ids), None):
        raise ConfigError(
            f"rank {stray.rank} is on node {stray.node}, which distributed.nodes lacks"
        )
    ((node, device), most), *_ = Counter((p.node, p.device) for p in places).most_common()
    if most > 1:
        raise ConfigError(f"distributed.ranks has {most} ranks on device {device} of node {node}")
    return Topology(ranks, places, nodes)


def _ranks(asked: Parallel) -> Ranks:
    tp = asked.tp if asked.tp > 1 else max(asked.ep, asked.adp)
    for key, groups in [("ep", asked.ep), ("adp", asked.adp)]:
        if tp % groups:
            raise ConfigError(
                f"distributed.parallel.{key} is {groups}, which must divide tp ({tp})"
            )
    return Ranks(tp, asked.ep, asked.adp, asked.pp)


def _nodes(asked: Distributed) -> dict[int, Node]:
    nodes = {node.id: node for node in asked.nodes}
    if len(nodes) < len(asked.nodes):
        raise ConfigError("distributed.nodes has two nodes with one id")
    if not nodes:
        if asked.control_host or asked.control_port:
            raise ConfigError("distributed.control_host and control_port need distributed.nodes")
        return nodes
    if (here := asked.coordinator_node) not in nodes:
        raise ConfigError(f"distributed.coordinator_node is {here}, which distributed.nodes lacks")
    nodes[here] = replace(nodes[here], ssh="")
    for node in nodes.values():
        if fault := _fault(node, asked):
            raise ConfigError(f"distributed.nodes: node {node.id} {fault}")
    return nodes


def _fault(node: Node, asked: Distributed) -> str | None:
    if node.ssh and not re.fullmatch(r"\w[\w.@:/\[\]%-]*", node.ssh):
        return 'needs an ssh like "user@host" or "ssh://user@host:port"'
    if node.ssh and not asked.control_host:
        return "is remote, so distributed.control_host must be an address at which it can reach us"
    if node.worker.startswith("-") or "=" in node.worker:
        return "has a worker that is no plain path"
    if name := next(
        (n for n in node.environment if not re.fullmatch(r"(?a)[A-Za-z_]\w*", n)), None
    ):
        return f"has {name!r} in its environment, which is no variable's name"
    if "\0" in "".join([node.worker, node.artifact, *node.environment.values()]):
        return "has a NUL character"
    if node.worker == EXTERNAL and (node.ssh or node.environment):
        return "has an external worker, so its ssh and environment would have no effect"
    if node.worker == EXTERNAL and not asked.control_port:
        return "has an external worker, which needs a fixed distributed.control_port"
    return None
