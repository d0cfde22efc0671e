"""What all ranks must have in common, as text by name, so that a refusal can say what differs."""

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import NamedTuple

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.reader import checksum
from jaxinfer.config.loading import shown_values
from jaxinfer.config.schema import Settings
from jaxinfer.platform.fingerprint import source_digest
from jaxinfer.platform.storage import digest
from jaxinfer.runtime.plan import Plan

_SHAPING: tuple[str, ...] = ("engine.", "speculative.", "distributed.parallel.", "vision.")
_SHAPING += ("model.random_weights", "model.vision", "model.audio")
# These concern one rank or node 0 alone, or name a file, or follow from node 0's [adapters].
_FREE = """
    engine.device engine.threads engine.batching engine.max_pending_requests engine.pending_timeout
    engine.max_adapters engine.max_adapter_rank speculative.model
"""


class Loader(NamedTuple):
    """How each rank, and node 0, gets from the same settings to the same model."""

    open: Callable[[Settings], dict[str, Bundle]]  # its checkpoints, by what a message calls them
    plan: Callable[..., Plan]  # from the settings, a `device`, and a function to `agree` on faults


def of_program(settings: Settings) -> dict[str, str]:
    versions = {f"{name} version": version(name) for name in ("jaxinfer", "jax", "jaxlib")}
    keys = shown_values(settings).items()
    shaping = {n: value for n, value in keys if n.startswith(_SHAPING) and n not in _FREE.split()}
    return versions | {"jaxinfer source": source_digest()[:12]} | shaping


def of_checkpoints(bundles: Mapping[str, Bundle]) -> dict[str, str]:
    def of_one(bundle: Bundle) -> str:
        shape = bundle.info.family, bundle.info.config, sorted(bundle.tensors.items())
        return digest(shape, checksum(bundle))[:12]

    return {name: of_one(bundle) for name, bundle in bundles.items()}


def of_plan(plan: Plan) -> dict[str, str]:
    """Other arithmetic could take one rank to another token than the rest."""
    device = "a CPU" if plan.device.platform == "cpu" else plan.device.name
    kernels = plan.ops.describe().partition(" on ")[0]
    return {"device": device, "kernels": kernels, "pool": f"{plan.kv.blocks} blocks"}


def difference(theirs: Mapping[str, str], ours: Mapping[str, str], other: str) -> str | None:
    for name in ours:
        if theirs.get(name) != ours[name]:
            return f"its {name} is {theirs.get(name)!s:.100}, and that of {other} is {ours[name]}"
    return None
