"""A plan's executables, each compiled or loaded on first use."""

import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.stages import Compiled

from jaxinfer.console import progress
from jaxinfer.decoding.sampling import Draws, likeliest, sample
from jaxinfer.layers.weights import bind
from jaxinfer.runtime.executables import ExecutableCache
from jaxinfer.runtime.forward import Batch, forward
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


class Programs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._disk = ExecutableCache(plan.device) if plan.device.is_present else None
        self._options = compiler_options(plan)
        self._loaded: dict[object, Compiled] = {}
        self._arenas = plan.layout.arenas(plan.blocks)
        self._sampled = ShapeDtypeStruct((plan.buckets.max_rows,), np.int32)
        info = plan.bundle.info
        self._model_key = repr(
            (info.family, info.config, plan.bundle.tensors, plan.ops, plan.layout, plan.batch_shape)
        )

    def prepare(self) -> None:
        """Readies all that generating can need."""
        buckets = self._plan.buckets.generating()
        with progress("Compiling", len(buckets)) as advance:
            self.reserve()
            for bucket in buckets:
                self.forward(bucket)
                self.sample(bucket, greedy=True)
                self.sample(bucket, greedy=False)
                advance(1)

    def workspace_bytes(self, bucket: Bucket) -> int:
        analysis: Any = self.forward(bucket).memory_analysis()
        return analysis.temp_size_in_bytes

    def reserve(self) -> Compiled:
        """() -> arenas"""
        ops = self._plan.ops
        key = ("reserve", repr(ops))
        return self._get(key, "the KV pool", lambda: ops.reserve(self._arenas), lambda: ())

    def forward(self, bucket: Bucket) -> Compiled:
        """(flat weights, donated arenas, batch, sampled tokens) -> (arenas, logits)"""
        plan = self._plan

        def step(weights: list[Array], arenas: list[Array], batch: Batch, sampled: Array) -> Any:
            model = bind(plan.model, jax.tree.unflatten(jax.tree.structure(plan.weights), weights))
            return forward(model, plan.ops, plan.layout, arenas, batch, sampled)

        def arguments() -> tuple[Any, ...]:
            batch = plan.batch_shape.pack([], bucket)
            return jax.tree.leaves(plan.weights), self._arenas, batch, self._sampled

        return self._get((self._model_key, *bucket), str(bucket), step, arguments, donate=(1,))

    def sample(self, bucket: Bucket, *, greedy: bool) -> Compiled:
        """(logits, draws) -> tokens, padded to the most rows so that any bucket can follow"""
        shape = (bucket.picks, self._plan.model.vocabulary)

        def draw(logits: Array, draws: Draws) -> Array:
            rows = logits[: bucket.rows]
            tokens = (likeliest(rows) if greedy else sample(rows, draws)).astype(jnp.int32)
            return jnp.pad(tokens, (0, self._sampled.shape[0] - bucket.rows))

        return self._get(
            ("sample", shape, bucket.rows, greedy),
            f"{'greedy ' * greedy}sampling x{bucket.rows}",
            draw,
            lambda: (ShapeDtypeStruct(shape, np.float32), Draws.pack([], bucket.rows)),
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

        if key not in self._loaded:
            whole_key = (key, self._arenas, self._sampled, self._options)
            self._loaded[key] = self._disk.get(whole_key, compile) if self._disk else compile()
        return self._loaded[key]
