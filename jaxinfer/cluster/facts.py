"""What all ranks must have in common, as text by name, so that a refusal can say what differs."""

from collections.abc import Mapping
from importlib.metadata import version

from jaxinfer.checkpoint import checksum
from jaxinfer.config.loading import shown_values
from jaxinfer.config.schema import Settings
from jaxinfer.fingerprint import source_digest
from jaxinfer.runtime.plan import Plan
from jaxinfer.sources import open_model
from jaxinfer.spec_decode.selection import companion_source
from jaxinfer.storage import digest

_SHAPING: tuple[str, ...] = ("engine.", "speculative.", "distributed.parallel.", "vision.")
_SHAPING += ("model.random_weights", "model.vision", "model.audio")
# These concern one rank or node 0 alone, or name a file, or follow from node 0's [adapters].
_FREE = """
    engine.device engine.threads engine.batching engine.max_pending_requests engine.pending_timeout
    engine.max_adapters engine.max_adapter_rank speculative.model
"""


def of_program(settings: Settings) -> dict[str, str]:
    versions = {f"{name} version": version(name) for name in ("jaxinfer", "jax", "jaxlib")}
    keys = shown_values(settings).items()
    shaping = {n: value for n, value in keys if n.startswith(_SHAPING) and n not in _FREE.split()}
    return versions | {"jaxinfer source": source_digest()[:12]} | shaping


def of_checkpoints(settings: Settings) -> dict[str, str]:
    facts = {}
    sources = {"checkpoint": settings.model, "drafter's checkpoint": companion_source(settings)}
    for name, source in sources.items():
        if source.path:
            bundle = open_model(source)
            shape = bundle.info.family, bundle.info.config, sorted(bundle.tensors.items())
            facts[name] = digest(shape, checksum(bundle))[:12]
    return facts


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
