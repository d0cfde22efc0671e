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
from jaxinfer.layers.weights import bind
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
            (info.family, info.config, plan.bundle.tensors, plan.layout, plan.batch_shape)
        )

    def prepare(self) -> None:
        """Readies all that a request can need."""
        buckets = self._plan.buckets.every()
        with progress("Compiling", len(buckets)) as advance:
            self.reserve()
            self.copy_block()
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
            pages = lax.optimization_barrier([arena[blocks[0]] for arena in arenas])
            return [
                lax.dynamic_update_index_in_dim(arena, page, blocks[1], 0)
                for arena, page in zip(arenas, pages, strict=True)
            ]

        arguments = self._arenas, np.zeros(2, np.int32)
        return self._get("copy", "copying a page", copy, lambda: arguments, donate=(0,))

    @_kept
    def forward(self, bucket: Bucket) -> Compiled:
        """(weights, donated arenas, packed batch, sampled tokens) -> (arenas, logits)"""
        plan = self._plan

        def step(weights: list[Array], arenas: list[Array], packed: Array, sampled: Array) -> Any:
            model = bind(plan.model, plan.weights.open(weights))
            batch = plan.batch_shape.unpack(packed, bucket)
            return forward(model, plan.ops, plan.layout, arenas, batch, sampled)

        def arguments() -> tuple[Any, ...]:
            packed = plan.batch_shape.pack([], bucket)
            return plan.weights.arrays, self._arenas, packed, self.sampled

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
