"""A plan's executables, each compiled or loaded on first use."""

import logging
import time
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.stages import Compiled

from jaxinfer.console import progress
from jaxinfer.decoding import logits as shaping
from jaxinfer.layers.step import Cache, Step
from jaxinfer.layers.weights import bind
from jaxinfer.ops import Adapters
from jaxinfer.runtime.executables import ExecutableCache
from jaxinfer.runtime.forward import forward
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.work import Bucket

log = logging.getLogger(__name__)


def compiler_options(plan: Plan) -> dict[str, Any]:
    if plan.device.platform == "cpu":
        # The kernels have their own threads, which XLA's would only compete with.
        return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    # Merging products of one input would join their weights anew in every step.
    options: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 0}
    options |= {} if plan.cuda_graph else {"xla_gpu_enable_command_buffer": ""}
    return options if plan.device.is_present else options | {"xla_gpu_autotune_level": 0}


def _kept(make: Callable[..., Compiled]) -> Callable[..., Compiled]:
    """Like `functools.cache` for a method, but the programs go when their owner does."""

    @wraps(make)
    def get(self: "Programs", *arguments: Any) -> Compiled:
        if (key := (make, arguments)) not in self._loaded:
            self._loaded[key] = make(self, *arguments)
        return self._loaded[key]

    return get


def _read(arrays: list[Array], index: Array) -> list[Array]:
    return [lax.dynamic_slice_in_dim(array, index, 1) for array in arrays]


def _write(arrays: list[Array], index: Array, rows: list[Array]) -> list[Array]:
    pairs = zip(arrays, rows, strict=True)
    return [lax.dynamic_update_slice_in_dim(array, row, index, 0) for array, row in pairs]


class Programs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._disk = ExecutableCache(plan.device) if plan.device.is_present else None
        self._options = compiler_options(plan)
        self._loaded: dict[object, Compiled] = {}
        self._arenas = plan.layout.arenas(plan.blocks)
        self.sampled = ShapeDtypeStruct((plan.buckets.every()[-1].picks,), np.int32)
        info = plan.bundle.info
        self._model_key = repr(
            (
                info.family,
                info.config,
                plan.bundle.tensors,
                plan.layout,
                plan.batch_shape,
                plan.bank,
            )
        )

    def prepare(self) -> None:
        """Readies all that a request can need."""
        buckets = self._plan.buckets.every()
        with progress("Compiling", len(buckets)) as advance:
            self.reserve()
            self.copy_block()
            self.read_block()
            self.write_block()
            if self._plan.bank.slots:
                self.empty_bank()
                self.write_adapter()
            for bucket in buckets:
                self.forward(bucket)
                for program in (self.edit, self.mask, self.rank):
                    program(bucket.picks)
                for greedy in (True, False):
                    self.draw(bucket.picks, greedy)
                advance(1)

    def workspace_bytes(self, bucket: Bucket) -> int:
        analysis: Any = self.forward(bucket).memory_analysis()
        return analysis.temp_size_in_bytes

    @_kept
    def reserve(self) -> Compiled:
        """() -> arenas"""
        ops = self._plan.ops
        return self._get("reserve", "the KV pool", lambda: ops.reserve(self._arenas), lambda: ())

    @_kept
    def copy_block(self) -> Compiled:
        """(donated arenas, [from, to]) -> arenas"""

        def copy(arenas: list[Array], blocks: Array) -> list[Array]:
            # The barrier keeps XLA from reading and writing in one loop, which copies the arena.
            return _write(arenas, blocks[1], lax.optimization_barrier(_read(arenas, blocks[0])))

        arguments = self._arenas, np.zeros(2, np.int32)
        return self._get("copy", "copying a page", copy, lambda: arguments, donate=(0,))

    @_kept
    def read_block(self) -> Compiled:
        """(arenas, block) -> pages"""
        return self._get("read", "reading a page", _read, lambda: (self._arenas, np.int32(0)))

    @_kept
    def write_block(self) -> Compiled:
        """(donated arenas, block, pages) -> arenas"""
        arguments = self._arenas, np.int32(0), self._plan.layout.arenas(1)
        return self._get("write", "writing a page", _write, lambda: arguments, donate=(0,))

    @_kept
    def empty_bank(self) -> Compiled:
        """() -> adapter bank"""
        bank = self._plan.bank
        zeros = partial(jnp.zeros, (bank.slots, bank.floats))
        return self._get(("bank", bank), "the adapter bank", zeros, lambda: ())

    @_kept
    def write_adapter(self) -> Compiled:
        """(donated [adapter bank], slot, [values]) -> [adapter bank]"""
        bank = self._plan.bank
        arguments = [bank.array], np.int32(0), [ShapeDtypeStruct((1, bank.floats), np.float32)]
        return self._get(("adapter", bank), "adapters", _write, lambda: arguments, donate=(0,))

    @_kept
    def forward(self, bucket: Bucket) -> Compiled:
        """((weights, adapter bank), donated arenas, packed batch, sampled tokens) -> (arenas, logits)"""
        plan = self._plan

        def step(held: Any, arenas: list[Array], packed: Array, sampled: Array) -> Any:
            (weights, bank), batch = held, plan.batch_shape.unpack(packed, bucket)
            cache = Cache(plan.layout, list(arenas), plan.batch_shape.pages_of(batch))
            adapters = None if bank is None else Adapters(bank, batch.adapters, plan.bank.rank)
            model = bind(plan.model, plan.weights.open(weights))
            logits = forward(
                model, batch, sampled, Step(plan.ops, batch.starts[-1], cache, adapters)
            )
            return cache.arenas, logits

        def arguments() -> tuple[Any, ...]:
            packed = plan.batch_shape.pack([], bucket)
            return (plan.weights.arrays, plan.bank.array), self._arenas, packed, self.sampled

        return self._get((self._model_key, *bucket), str(bucket), step, arguments, donate=(1,))

    @_kept
    def edit(self, rows: int) -> Compiled:
        """(logits, edits) -> logits"""
        return self._on_logits("penalties", rows, shaping.edit, lambda: shaping.no_edits(rows))

    @_kept
    def mask(self, rows: int) -> Compiled:
        """(logits, masks) -> logits"""
        masks = partial(shaping.pack_masks, [], rows, self._plan.model.vocabulary)
        return self._on_logits("masks", rows, shaping.mask, masks)

    @_kept
    def draw(self, rows: int, greedy: bool) -> Compiled:
        """(logits, draws) -> tokens, padded to the most rows so that any bucket can follow"""

        def draw(logits: Array, draws: Array) -> Array:
            tokens = self._plan.ops.draw(logits, draws, greedy=greedy)
            return jnp.pad(tokens, (0, self.sampled.shape[0] - rows))

        name = f"{'greedy ' * greedy}sampling"
        return self._on_logits(name, rows, draw, lambda: shaping.pack_draws([], rows))

    @_kept
    def rank(self, rows: int) -> Compiled:
        """(logits, tokens) -> what `logits.rank` gives"""
        return self._on_logits("logprobs", rows, shaping.rank, lambda: self.sampled)

    def _on_logits(
        self, name: str, rows: int, function: Callable[..., Any], argument: Callable[[], Any]
    ) -> Compiled:
        shape = (rows, self._plan.model.vocabulary)
        return self._get(
            (name, shape),
            f"{name} x{rows}",
            function,
            lambda: (ShapeDtypeStruct(shape, np.float32), argument()),
        )

    def _get(
        self,
        key: object,
        name: str,
        function: Callable[..., Any],
        arguments: Callable[[], tuple[Any, ...]],
        donate: tuple[int, ...] = (),
    ) -> Compiled:
        def compile() -> Compiled:
            began, device = time.perf_counter(), self._plan.device
            abstract = jax.tree.map(
                lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=device.sharding), arguments()
            )
            jitted = jax.jit(function, donate_argnums=donate, out_shardings=device.sharding)
            program = jitted.lower(*abstract).compile(self._options)
            log.info("Compiled %s in %.1f s", name, time.perf_counter() - began)
            return program

        whole_key = (key, self._plan.ops, self._arenas, self.sampled, self._options)
        return self._disk.get(whole_key, compile) if self._disk else compile()
