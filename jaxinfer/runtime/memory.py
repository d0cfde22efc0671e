"""How a device's memory is shared among weights, a step's temporaries and the pool."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from flax import nnx

from jaxinfer.config.schema import Engine
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError
from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.experts import Experts
from jaxinfer.layers.recurrent import Convolution
from jaxinfer.layers.sparse_attention import Indexer
from jaxinfer.layers.weights import declared_weights, modules
from jaxinfer.models import tower
from jaxinfer.models.family import LanguageModel
from jaxinfer.ops.store import OnHost, SeparateArrays, Store, device_bytes
from jaxinfer.platform.device import Device
from jaxinfer.platform.machine import total_memory
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.chunks import Buckets
from jaxinfer.runtime.kv_plan import LEAST_CONTEXT
from jaxinfer.runtime.sharding import Sharding

log = logging.getLogger(__name__)

FEW_REQUESTS = 8  # that run at once on a CPU, and on a GPU however little memory is left

_MANY_REQUESTS = 256
_SHORT_REQUEST = 1024  # tokens. An automatic concurrency is as many of these as the pool holds
_LONG_REQUESTS = 2  # of the whole context, that an automatic pool holds however few run at once
_ROUNDING = 64 * 2**20  # of an automatic pool, whose size is a compiled shape and must not drift
_SPARE_STATES = 3  # in an automatic pool, for the checkpoints of each request
_RECURRENT_CHUNK = 64  # tokens, to which a recurrent layer may pad each row
_INDEX_BYTES = 2**30  # for the scores of an index, and the keys that it chose


def most_requests(settings: Engine, device: Device, step_tokens: int) -> int:
    """Whatever the memory. Automatic ones leave half of a step for prompts and drafts."""
    automatic = FEW_REQUESTS if device.platform == "cpu" else min(_MANY_REQUESTS, step_tokens // 2)
    return settings.max_concurrency or automatic


def workspace(parts: list[nnx.Module], sharding: Sharding, buckets: Buckets) -> int:
    """A generous estimate of a step's temporaries: the widest activations, logits and trials."""
    declared = {n: w for n, w in sharding.declared.items() if not n.startswith(tower.PREFIXES)}
    sizes = [
        pair for w in declared.values() for pair in zip(w.axes, w.stacked_shape[-2:], strict=True)
    ]
    vocabulary = sharding.ranks.tp * max(size for axis, size in sizes if axis == "vocabulary")
    mixtures = [part.mixture for part in parts if isinstance(part, Experts)]
    stacked = max((max(w.stacked_shape[1:]) for w in declared.values() if w.experts), default=0)
    widths = (size for axis, size in sizes if axis != "vocabulary")
    widest = max(*widths, *(mixture.chosen * stacked for mixture in mixtures))
    channels = [part.channels for part in parts if isinstance(part, Convolution)]
    each_pick = 6 * vocabulary + 2 * sum(channels) * bool(buckets.draft_tokens)
    each_row = 4 * _RECURRENT_CHUNK * max(channels, default=0)
    indexing = _INDEX_BYTES * any(isinstance(part, Indexer) for part in parts)
    floats = 6 * buckets.max_tokens * widest + buckets.max_logits * each_pick
    return 4 * (floats + buckets.max_rows * each_row) + indexing


@dataclass
class Budget:
    settings: Engine
    device: Device
    layout: CacheLayout
    context: int
    fixed: int  # all but weights and the pool

    def concurrency(
        self, weights: Store, rows: int, adp_groups: int, each: Callable[[int], int]
    ) -> int:
        """How many of an adp group's `rows` to plan for. `each` gives the workspace for so many."""
        if self.settings.max_concurrency:
            return rows
        request = (
            self.layout.blocks_for(min(self.context, _SHORT_REQUEST)) * self.layout.block_bytes
        )

        def fits(rows: int) -> bool:
            room = self._left(weights) - each(rows)
            pool = self.settings.context_capacity or self._beside_tuning(room, weights)
            return rows * request <= pool <= room

        fewest = -(-FEW_REQUESTS // adp_groups)
        return next(filter(fits, range(rows, fewest, -fewest)), fewest)

    def place(self, weights: Store, model: LanguageModel, sharding: Sharding) -> Store:
        """Leaves on the host the experts of as many of each stage's layers as must stay there."""
        asked, stages = (
            self.settings.host_experts,
            defaultdict[int, list[tuple[str, Experts]]](list),
        )
        for name, module in modules(model):
            if isinstance(module, Experts):
                stages[sharding.ranks.stage_of(int(name.split(".")[1]))].append((name, module))
        most = max(map(len, stages.values()), default=0)
        if asked and (asked > most or not isinstance(weights, SeparateArrays)):
            reason = f"a rank has {most} layers of experts" if asked > most else "this is a CPU"
            raise ConfigError(f"engine.host_experts is {asked}, but {reason}")
        if not most or not isinstance(weights, SeparateArrays):
            return weights

        name, module = next(iter(stages.values()))[0]
        each = sum(map(weights.bytes_of, _stacks(name, module)))
        count = self._layers_to_leave(weights, each, most) if asked is None else asked
        if not count:
            return weights
        if (
            self.device.is_present
            and (size := count * each * self.device.ranks_here) > total_memory()
        ):
            raise ConfigError(
                f"the experts of {count} layers are to stay in host memory, but they take "
                f"{format_bytes(size)} and this machine has {format_bytes(total_memory())}"
            )
        if asked is None:
            log.warning("The experts of %d layers stay in host memory, which is slower", count)
        names, self.fixed = list[str](), self.fixed + 2 * each  # for those that a step fetches
        for name, module in (pair for its in stages.values() for pair in its[:count]):
            module.is_on_host = True
            names += _stacks(name, module)
        return weights.with_on_host(names)

    def _layers_to_leave(self, weights: Store, each: int, most: int) -> int:
        """The fewest that leave room for one whole request."""
        lacking = (self.settings.context_capacity or self._whole_request) - self._left(weights)
        is_short = lacking > 0 and self.device.platform != "cpu"
        return min(most, 2 - -lacking // each) if is_short else 0

    @property
    def _needed_context(self) -> int:
        return self.settings.max_context or min(self.context, LEAST_CONTEXT)

    @property
    def _whole_request(self) -> int:
        return self.layout.blocks_for(self._needed_context) * self.layout.block_bytes + _ROUNDING

    def _left(self, weights: Store) -> int:
        used = self.fixed + device_bytes(weights) + self.settings.memory_headroom
        return self.device.memory - used

    def room(self, weights: Store) -> int:
        """The most bytes that the pool could have."""
        room, wanted = self._left(weights), self.settings.context_capacity
        if room <= 0 or room < (wanted or 0):
            raise ConfigError(
                f"{self.device.name} has {format_bytes(self.device.memory)} of memory, too little "
                f"for {format_bytes(self.fixed + device_bytes(weights))} of weights and workspace, "
                f"engine.memory_headroom of {format_bytes(self.settings.memory_headroom)} and "
                + (f"engine.context_capacity of {format_bytes(wanted)}" if wanted else "a KV cache")
            )
        return room

    def blocks(self, weights: Store, rows: int) -> int:
        layout, room = self.layout, self.room(weights)
        if (wanted := self.settings.context_capacity) is not None:
            return wanted // layout.block_bytes
        usable = self._blocks_for(rows)
        if self.device.is_shared and not self.settings.max_concurrency:
            ordinary = rows * self._kept_blocks(min(self.context, 2 * _SHORT_REQUEST))
            usable = min(usable, max(ordinary, self._blocks_for(FEW_REQUESTS)))
        if self.device.platform == "cpu":
            share = room // 2  # the system lives in RAM too
        else:
            share = min(room, max(self._beside_tuning(room, weights), self._whole_request))
        return min((share // _ROUNDING * _ROUNDING or share) // layout.block_bytes, usable)

    def _blocks_for(self, requests: int) -> int:
        long = min(requests, _LONG_REQUESTS) * self._kept_blocks(self.context)
        return max(long, requests * self._kept_blocks(self._needed_context))

    def _kept_blocks(self, tokens: int) -> int:
        """All that a request of that length can use, and leave in the prefix cache."""
        pages = sum(len(group.pages(0, tokens)) for group in self.layout.groups)
        return pages + _SPARE_STATES * self.layout.state_blocks

    def _beside_tuning(self, room: int, weights: Store) -> int:
        """XLA tunes a program on copies of its operands, and may do so after the pool is made."""
        largest_weight = max(total_bytes([x]) for x in weights.arrays if not isinstance(x, OnHost))
        largest_page = max(total_bytes([page]) for page in self.layout.kv_caches(1))
        block = self.layout.block_bytes
        return min(room - largest_weight, room * block // (block + largest_page))

    def fitting_context(self, blocks: int) -> int:
        """The pool must hold one whole request, or that request could never finish."""
        needed, fitting = self.layout.blocks_for(self.context), self.layout.tokens_in(blocks)
        if blocks >= needed:
            return self.context
        size = format_bytes(needed * self.layout.block_bytes)
        shortage = (
            f"a context of {self.context} tokens needs {size}, but the "
            f"KV pool (engine.context_capacity) holds {fitting} tokens"
        )
        if self.settings.max_context or not fitting:
            raise ConfigError(f"{shortage}: lower engine.max_context, or make more room")
        level = logging.WARNING if fitting < self._needed_context else logging.INFO
        log.log(level, "engine.max_context is lowered to %d: %s", fitting, shortage)
        return fitting


def _stacks(name: str, experts: Experts) -> list[str]:
    """The weights that may stay on the host. Biases are small, and are indexed on the device."""
    return [its for its, like in declared_weights(experts, f"{name}.").items() if like.experts]
