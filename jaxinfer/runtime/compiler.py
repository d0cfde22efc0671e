"""Compiling a function for a plan's device, unless it is in the cache."""

import logging
import operator
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, Generic, TypeVar

from jax.stages import Compiled

from jaxinfer.platform import machine
from jaxinfer.platform.console import progress
from jaxinfer.runtime.executables import ExecutableCache
from jaxinfer.runtime.network_plan import NetworkPlan

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # programs are traced one at a time, so more would only wait
_THREAD_BYTES = 4 * 2**30  # of the host's memory, for each program that XLA is compiling
_QUIET_SECONDS = 2  # among many programs, a quicker one would only fill the log

_thread = threading.local()


P = TypeVar("P", bound=NetworkPlan)


def compiler_options(plan: NetworkPlan) -> dict[str, Any]:
    if plan.device.platform == "cpu":
        # The kernels have their own threads, which XLA's would only compete with.
        return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    # Merging products of one input would join their weights anew in every step.
    options: dict[str, Any] = {"xla_gpu_dot_merger_threshold_mb": 0}
    # cuBLAS takes one launch for a product. Triton may take two, and is tuned anew for each bucket.
    options["xla_gpu_enable_triton_gemm"] = False
    # The first counts a donated pool twice, and would recompute values to save memory that is not
    # short. The second pads a product's operands in further launches, which cuBLAS never needs.
    options["xla_disable_hlo_passes"] = "rematerialization,cublas-pad-for-gemms"
    # It would hand a kernel a slice in place, which Mosaic refuses as misaligned. Each such call
    # would also end the CUDA graph.
    options["xla_gpu_enable_dynamic_slice_fusion"] = False
    options |= {} if plan.cuda_graph else {"xla_gpu_enable_command_buffer": ""}
    if plan.ranks.count > 1:  # one rank may compile what the others find in their caches
        options["xla_gpu_shard_autotuning"] = False
    return options if plan.device.is_present else options | {"xla_gpu_autotune_level": 0}


def kept(make: Callable[..., Compiled]) -> Callable[..., Compiled]:
    """Like `functools.cache` for a method, but the programs go when their owner does.

    Threads that want the same one wait for the first to make it.
    """

    @wraps(make)
    def get(self: "Compiler[Any]", *arguments: Any) -> Compiled:
        if (key := (make, arguments)) not in self.loaded:
            with self.making.setdefault(key, threading.Lock()):
                if key not in self.loaded:
                    self.loaded[key] = make(self, *arguments)
        return self.loaded[key]

    return get


def compile_in_parallel(programs: Sequence[Callable[[], Compiled]]) -> None:
    """Compiles or loads them on several threads, which XLA does without holding the GIL."""
    threads = min(machine.usable_cores(), machine.total_memory() // _THREAD_BYTES, _MOST_THREADS)
    quiet = _thread, "quiet_seconds", _QUIET_SECONDS
    pool = ThreadPoolExecutor(max(1, threads), "compiler", setattr, quiet)
    if programs:
        log.info("Loading or compiling %d programs", len(programs))
    try:
        with progress("Compiling", len(programs)) as advance:
            for _ in pool.map(operator.call, programs):
                advance(1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for XLA


class Compiler(Generic[P]):
    def __init__(self, plan: P) -> None:
        self.plan = plan
        self.loaded: dict[object, Compiled] = {}
        self.making: dict[object, threading.Lock] = {}
        self._disk = ExecutableCache(plan.device) if plan.device.is_present else None
        self._options = compiler_options(plan)

    def prepare(self) -> None:
        """Readies all that a request can need."""
        raise NotImplementedError

    def get(
        self,
        key: object,
        name: str,
        function: Callable[..., Any],
        arguments: Callable[[], tuple[Any, ...]],
        donate: tuple[int, ...] = (),
    ) -> Compiled:
        plan = self.plan

        def compile() -> Compiled:
            lowered, began = plan.mesh.lower(function, arguments(), donate), time.perf_counter()
            program = lowered.compile(self._options)
            seconds = time.perf_counter() - began
            is_quiet = seconds < getattr(_thread, "quiet_seconds", 0)
            level = logging.DEBUG if is_quiet else logging.INFO
            log.log(level, "Compiled %s in %.1f s", name, seconds)
            return program

        return self._disk.get(self._whole(key), compile) if self._disk else compile()

    def is_stored(self, key: object) -> bool:
        return bool(self._disk and self._disk.has(self._whole(key)))

    def _whole(self, key: object) -> object:
        return key, self.plan.ranks, self.plan.common_key, self._options

    def results_of(self, program: Compiled) -> Any:
        return self.plan.mesh.as_one_rank(program.out_info)
