"""`jaxinfer worker`."""

import os
import sys
import threading
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from jaxinfer.cli.arguments import Overrides, Source
from jaxinfer.config import file_layer, flag_layer, read_config
from jaxinfer.config.values import expanded
from jaxinfer.errors import ConfigError
from jaxinfer.platform import interrupts
from jaxinfer.platform.console import start_logging

if TYPE_CHECKING:
    from jaxinfer.distributed.messages import Orders


def worker(
    config: Annotated[str, typer.Argument(help="The TOML file that node 0 runs with.")],
    rank: Annotated[int, typer.Option(help="Which of its ranks to be.")],
    overrides: Overrides = None,
) -> None:
    """Run one rank of a model that node 0 serves."""
    from jaxinfer.distributed.messages import Orders
    from jaxinfer.distributed.topology import topology_of
    from jaxinfer.distributed.worker import Worker
    from jaxinfer.loader.planning import LOADER

    if config == "-":
        orders = _read_orders()
        start_logging(orders.settings.logging.level or "warning")
    else:
        layers = file_layer(expanded(config)), flag_layer(overrides or [])
        topology = topology_of(read_config(*layers).settings)
        if not (topology.nodes and 0 <= rank < len(topology.places)):
            raise ConfigError(f"distributed.nodes and distributed.parallel have no rank {rank}")
        own = {"model.path": topology.node_of(rank).artifact or None}
        settings = Source(config, overrides=overrides).settings(own, log_level="info")
        orders = Orders(settings, os.environ.get("JAXINFER_CLUSTER_KEY", ""))
    interrupts.ending_at_once()  # a collective would never return to Python
    Worker(orders.settings, rank, orders.key, LOADER).run()


def _read_orders() -> "Orders":
    """From node 0, which has started us and keeps our input open for as long as it lives."""

    from jaxinfer.distributed.messages import Orders
    from jaxinfer.distributed.worker import leave

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        leave("node 0 has gone")

    try:
        orders = msgspec.json.decode(sys.stdin.buffer.readline(2**24), type=Orders)
    except msgspec.DecodeError as error:
        raise ConfigError(f"node 0 may have another version of jaxinfer: {error}") from None
    threading.Thread(target=watch, daemon=True).start()
    return orders
