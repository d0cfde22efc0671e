"""Everything that is decided before a weight is read: shapes, buckets and the size of the pool."""

import logging
from dataclasses import dataclass, replace

from jaxinfer.checkpoint import Bundle
from jaxinfer.config.schema import Engine
from jaxinfer.config.values import format_bytes
from jaxinfer.device import Device
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models import LanguageModel, find_family
from jaxinfer.ops import Attending, Backend, Needs, select_backend
from jaxinfer.ops.store import Store
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.forward import BatchShape
from jaxinfer.runtime.work import SCORED_TOKENS, Buckets

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 8192
_ROUNDING = 64 * 2**20  # of an automatic pool, whose size is a compiled shape and must not drift


@dataclass(frozen=True)
class Plan:
    bundle: Bundle
    model: LanguageModel
    device: Device
    ops: Backend
    weights: Store
    layout: CacheLayout
    buckets: Buckets
    max_context: int
    blocks: int
    room: int  # the most bytes that the pool could have
    cuda_graph: bool

    @property
    def batch_shape(self) -> BatchShape:
        pages = max(self.layout.blocks_for(self.max_context))
        return BatchShape(self.model.position_axes, len(self.layout.groups), pages)

    @property
    def weight_bytes(self) -> int:
        return total_bytes(self.weights.arrays)

    @property
    def pool_bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    @property
    def pool_tokens(self) -> int:
        return self.layout.tokens_in(self.blocks)

    @property
    def fitting_tokens(self) -> int:
        return self.layout.tokens_in(self.room // self.layout.block_bytes)

    def describe(self) -> str:
        return (
            f"{self.bundle.info.name} on {self.device.name}, {self.ops.describe()}: "
            f"{format_bytes(self.weight_bytes)} of weights, {format_bytes(self.pool_bytes)} of "
            f"{self.layout.format.name} KV for {self.pool_tokens} tokens, "
            f"up to {self.max_context} a request"
        )


def make_plan(bundle: Bundle, settings: Engine, device: Device) -> Plan:
    model = find_family(bundle.info.family).build(bundle.info.config)
    declared = {name: weight.shape for name, weight in declared_weights(model).items()}
    if declared != {name: tensor.shape for name, tensor in bundle.tensors.items()}:
        raise ModelError(f"the tensors of {bundle.info.name} do not match its config")

    kv_dtype = settings.kv_dtype or ("float32" if settings.precision == "exact" else "bf16")
    layout = CacheLayout.of(model.caches(), KV_FORMATS[kv_dtype])
    if not all(layout.format.supports(group.head_dim) for group in layout.groups):
        raise ConfigError(
            f'engine.kv_dtype = "{kv_dtype}" needs a head size that is a power of two and at least '
            f"32, and {bundle.info.name} has {layout.groups[0].head_dim}"
        )

    context = settings.max_context or min(model.trained_context, _DEFAULT_CONTEXT)
    if context > model.trained_context:
        raise ConfigError(
            f"engine.max_context is {context}, but {bundle.info.name} was trained for "
            f"{model.trained_context} tokens"
        )
    needs = Needs(
        {tensor.format for tensor in bundle.tensors.values()},
        {(g.head_dim, Attending(layout.format, g.head_dim**-0.5, g.window)) for g in layout.groups},
    )
    ops = select_backend(settings, device, needs)
    layout = replace(layout, is_stacked=ops.stacks_arenas)
    weights = ops.store({name: (t.format, t.shape) for name, t in bundle.tensors.items()})

    rows = settings.max_concurrency
    chunk = settings.prefill_chunk or (512 if device.platform == "cpu" else 2048)
    buckets = Buckets(max(min(chunk, context * rows), rows), rows)

    fixed = total_bytes(weights.arrays) + _workspace(bundle, model, buckets)
    room = _room(settings, device, fixed)
    blocks = (settings.context_capacity or 0) // layout.block_bytes
    if settings.context_capacity is None:
        share = room // 2 if device.platform == "cpu" else room  # the system lives in RAM too
        rounded = share // _ROUNDING * _ROUNDING or share
        blocks = min(rounded // layout.block_bytes, rows * sum(layout.blocks_for(context)))
    context = _fitting_context(context, settings, layout, blocks)
    return Plan(
        bundle,
        model,
        device,
        ops,
        weights,
        layout,
        buckets,
        context,
        blocks,
        room,
        settings.cuda_graph,
    )


def _workspace(bundle: Bundle, model: LanguageModel, buckets: Buckets) -> int:
    """A generous estimate of a step's temporaries: a few of the widest activations, and logits."""
    widest = max(n for t in bundle.tensors.values() for n in t.shape if n != model.vocabulary)
    logits = 6 * (buckets.max_rows + SCORED_TOKENS) * model.vocabulary
    return 4 * (6 * buckets.max_tokens * widest + logits)


def _room(settings: Engine, device: Device, fixed: int) -> int:
    room = device.memory - fixed - settings.memory_headroom
    if room <= 0 or room < (settings.context_capacity or 0):
        wanted = settings.context_capacity
        raise ConfigError(
            f"{device.name} has {format_bytes(device.memory)} of memory, too little for "
            f"{format_bytes(fixed)} of weights and workspace, engine.memory_headroom of "
            f"{format_bytes(settings.memory_headroom)} and "
            + (f"engine.context_capacity of {format_bytes(wanted)}" if wanted else "a KV cache")
        )
    return room


def _fitting_context(context: int, settings: Engine, layout: CacheLayout, blocks: int) -> int:
    """The pool must hold one whole request, or that request could never finish."""
    needed = sum(layout.blocks_for(context))
    if blocks >= needed:
        return context
    fitting = layout.tokens_in(blocks)
    shortage = (
        f"a context of {context} tokens needs {format_bytes(needed * layout.block_bytes)}, but the "
        f"KV pool (engine.context_capacity) holds {fitting} tokens"
    )
    if settings.max_context or not fitting:
        raise ConfigError(f"{shortage}: lower engine.max_context, or make more room")
    log.warning("engine.max_context is lowered to %d: %s", fitting, shortage)
    return fitting
