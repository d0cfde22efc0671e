"""Everything that is decided before a weight is read: shapes, buckets and the size of the pool."""

import logging
from dataclasses import dataclass, replace

from jaxinfer.checkpoint import Bundle
from jaxinfer.config.schema import Engine
from jaxinfer.config.values import format_bytes
from jaxinfer.device import Device
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers.cache import CacheLayout, PagedKV
from jaxinfer.layers.experts import MixtureOfExperts
from jaxinfer.layers.recurrent import GatedDeltaNet
from jaxinfer.layers.weights import declared_weights, modules
from jaxinfer.models import LanguageModel, find_family
from jaxinfer.ops import Attending, Backend, Needs, select_backend
from jaxinfer.ops.store import Shapes, Store
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.bank import Bank
from jaxinfer.runtime.forward import BatchShape
from jaxinfer.runtime.work import SCORED_TOKENS, Buckets

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 8192
_ROUNDING = 64 * 2**20  # of an automatic pool, whose size is a compiled shape and must not drift
_SPARE_STATES = 3  # in an automatic pool, for the checkpoints of each request


@dataclass(frozen=True)
class Plan:
    bundle: Bundle
    model: LanguageModel
    device: Device
    ops: Backend
    weights: Store
    bank: Bank
    layout: CacheLayout
    buckets: Buckets
    max_context: int
    blocks: int
    room: int  # the most bytes that the pool could have
    cuda_graph: bool

    @property
    def batch_shape(self) -> BatchShape:
        pages = tuple(len(group.pages(0, self.max_context)) for group in self.layout.groups)
        return BatchShape(self.model.position_axes, pages)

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

    @property
    def active_bytes(self) -> float:
        """Of the weights that one token reads: not all experts, nor an untied embedding table."""
        size, declared = self.weights.bytes_of, declared_weights(self.model)
        unread: float = size("embed_tokens.weight") if "lm_head.weight" in declared else 0
        for name, module in modules(self.model):
            if isinstance(module, MixtureOfExperts):
                stacks = sum(size(n) for n in declared if n.startswith(f"{name}.experts."))
                unread += stacks * (1 - module.mixture.chosen / module.mixture.experts)
        return self.weight_bytes - unread

    def describe(self) -> str:
        return (
            f"{self.bundle.info.name} on {self.device.name}, {self.ops.describe()}: "
            f"{format_bytes(self.weight_bytes)} of weights, {format_bytes(self.pool_bytes)} of "
            f"{self.layout.format.name} KV for {self.pool_tokens} tokens, "
            f"up to {self.max_context} a request"
        )


def make_plan(bundle: Bundle, settings: Engine, device: Device) -> Plan:
    model = find_family(bundle.info.family).build(bundle.info.config)
    declared = declared_weights(model)
    if {n: w.shape for n, w in declared.items()} != {n: t.shape for n, t in bundle.tensors.items()}:
        raise ModelError(f"the tensors of {bundle.info.name} do not match its config")

    context = settings.max_context or min(model.trained_context, _DEFAULT_CONTEXT)
    if context > model.trained_context:
        raise ConfigError(
            f"engine.max_context is {context}, but {bundle.info.name} was trained for "
            f"{model.trained_context} tokens"
        )
    rows = settings.max_concurrency
    chunk = settings.prefill_chunk or (512 if device.platform == "cpu" else 2048)
    buckets = Buckets(max(min(chunk, context * rows), rows), rows)

    layout = _layout(bundle, model, settings, buckets)
    shapes = {n: (t.format, declared[n].stacked_shape) for n, t in bundle.tensors.items()}
    ops = select_backend(settings, device, _needs(model, shapes, layout))
    layout, weights = replace(layout, is_stacked=ops.stacks_arenas), ops.store(shapes)
    bank = Bank.install(model, settings.max_adapters or 0, settings.max_adapter_rank or 0)

    fixed = total_bytes(weights.arrays) + bank.bytes + _workspace(model, shapes, buckets)
    room = _room(settings, device, fixed)
    blocks = (settings.context_capacity or 0) // layout.block_bytes
    if settings.context_capacity is None:
        share = room // 2 if device.platform == "cpu" else room  # the system lives in RAM too
        rounded = share // _ROUNDING * _ROUNDING or share
        whole = sum(len(group.pages(0, context)) for group in layout.groups)
        usable = rows * (whole + _SPARE_STATES * layout.state_blocks)
        blocks = min(rounded // layout.block_bytes, usable)
    context = _fitting_context(context, settings, layout, blocks)
    return Plan(
        bundle,
        model,
        device,
        ops,
        weights,
        bank,
        layout,
        buckets,
        context,
        blocks,
        room,
        settings.cuda_graph,
    )


def _layout(
    bundle: Bundle, model: LanguageModel, settings: Engine, buckets: Buckets
) -> CacheLayout:
    kv_dtype = settings.kv_dtype or ("float32" if settings.precision == "exact" else "bf16")
    format, caches = KV_FORMATS[kv_dtype], model.caches()
    for kv in caches:
        if isinstance(kv, PagedKV) and not format.supports(kv.head_dim):
            raise ConfigError(
                f'engine.kv_dtype = "{kv_dtype}" needs a head size that is a power of two and at '
                f"least 32, and {bundle.info.name} has {kv.head_dim}"
            )
    return CacheLayout.of(caches, format, buckets.max_tokens)


def _needs(model: LanguageModel, shapes: Shapes, layout: CacheLayout) -> Needs:
    paged = [kv for kv in layout.places if isinstance(kv, PagedKV)]
    nets = [module for _, module in modules(model) if isinstance(module, GatedDeltaNet)]
    return Needs(
        {format for format, shape in shapes.values() if len(shape) == 2},
        {(kv.head_dim, Attending(layout.format, kv.head_dim**-0.5, kv.window)) for kv in paged},
        {format for format, shape in shapes.values() if len(shape) == 3},
        {(net.heads, net.cache.page_floats(layout.page)) for net in nets},
    )


def _workspace(model: LanguageModel, shapes: Shapes, buckets: Buckets) -> int:
    """A generous estimate of a step's temporaries: a few of the widest activations, and logits."""
    widths = [n for _, shape in shapes.values() for n in shape[-2:] if n != model.vocabulary]
    mixtures = [m.mixture for _, m in modules(model) if isinstance(m, MixtureOfExperts)]
    stacked = max((max(shape[1:]) for _, shape in shapes.values() if shape[2:]), default=0)
    widest = max(*widths, *(mixture.chosen * stacked for mixture in mixtures))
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
    needed = layout.blocks_for(context)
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
