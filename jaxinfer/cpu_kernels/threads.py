"""The threads that run the kernels.

A decode step makes hundreds of calls, some only microseconds long. XLA's own pool parks its
threads between calls, so these spin for a moment instead, and sleep once the model is idle.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxinfer.cpu_kernels.isa import instruction_set
from jaxinfer.cpu_kernels.language import (
    Closure,
    Int,
    Ref,
    Value,
    Var,
    call,
    ceil_div,
    constant,
    loop,
    minimum,
    routine,
    scratch,
    static_memory,
    when,
    where,
    while_true,
)

_MOST_THREADS = 256
_STAY_AWAKE = 2_000_000  # nanoseconds
_STACK_BYTES = 8 * 2**20
_ROW_FLOATS = 2048  # about as many as a task of `parallel_rows` takes

_OPAQUE = (np.uint8, 128)  # room for a pthread's mutex, condition or attributes, or an fenv_t
_POOL = np.dtype(
    [
        # One cache line tells a worker all about a job.
        *((name, np.int64) for name in ("job", "is_open", "working", "sleepers", "threads")),
        *((name, np.uintp) for name in ("task", "environment", "unused")),
        # A thread's tasks, with the end above the beginning in one word, on a line of its own.
        ("shares", np.int64, (_MOST_THREADS, 8)),
        *((name, *_OPAQUE) for name in ("job_mutex", "sleep_mutex", "wake", "float_mode")),
        *((name, np.int64) for name in ("is_claimed", "is_ready", "started", "numbered")),
    ]
)


def parallel(count: Int, threads: Int) -> Iterator[Value]:
    """A loop on up to so many threads, the caller among them.

    A thread takes consecutive tasks, so what one task prefetches serves the next.
    """
    task = Closure()
    with task.defined() as index:
        yield index
    count, threads = constant(count, np.int64), constant(threads, np.int64)
    _run_tasks(count, threads, task.address, task.environment.pointer.astype(np.uintp))


def parallel_rows(rows: Int, width: Int, threads: Int) -> Iterator[Value]:
    """The same for light work, of which a task takes several rows."""
    span = ceil_div(_ROW_FLOATS, width)
    for task in parallel(ceil_div(rows, span), threads):
        yield from loop(task * span, minimum(rows, (task + 1) * span))


@routine
def _run_tasks(count: Value, threads: Value, task: Value, environment: Value) -> None:
    threads = minimum(minimum(threads, count), _MOST_THREADS)
    with when(threads <= 1):
        for index in loop(count):
            call(task, index, environment)
    with when(threads > 1), _only_job(pool := static_memory(_POOL)):
        _start_workers(pool, threads - 1)
        pool["task"], pool["environment"], pool["threads"] = task, environment, threads
        for thread in loop(threads):
            begin, end = count * thread // threads, count * (thread + 1) // threads
            pool["shares", thread, 0] = end << 32 | begin
        pool.at("is_open").atomic_store(1)
        pool.at("job").atomic_add(1)
        with when(pool.at("sleepers").atomic_load() > 0), _locked(pool["sleep_mutex"]):
            call("pthread_cond_broadcast", pool["wake"])
        _work(pool, 0)
        # Only workers that joined in are waited for: one that lost its core delays nobody.
        pool.at("is_open").atomic_store(0)
        _spin_while(lambda: pool.at("working").atomic_load() > 0)


@contextmanager
def _locked(mutex: Ref) -> Iterator[None]:
    call("pthread_mutex_lock", mutex)
    yield
    call("pthread_mutex_unlock", mutex)


@contextmanager
def _only_job(pool: Ref) -> Iterator[None]:
    """The first caller readies the pool."""
    with when(pool.at("is_ready").atomic_load() == 0):
        with when(pool.at("is_claimed").compare_exchange(0, 1)):
            call("pthread_mutex_init", pool["job_mutex"], 0)
            call("pthread_mutex_init", pool["sleep_mutex"], 0)
            call("pthread_cond_init", pool["wake"], 0)
            call("fegetenv", pool["float_mode"])  # XLA's, which flushes subnormals
            pool.at("is_ready").atomic_store(1)
        _spin_while(lambda: pool.at("is_ready").atomic_load() == 0)
    with _locked(pool["job_mutex"]):
        yield


def _start_workers(pool: Ref, wanted: Value) -> None:
    """If the system refuses one, the others take its share."""
    thread, attributes = scratch(np.uintp), scratch(*_OPAQUE)
    for _ in while_true(lambda: pool["started"] < wanted):
        call("pthread_attr_init", attributes)
        call("pthread_attr_setstacksize", attributes, _STACK_BYTES)
        call("pthread_create", thread, attributes, _serve.address(pool.pointer), pool)
        call("pthread_attr_destroy", attributes)
        pool["started"] += 1


def _work(pool: Ref, thread: Int) -> None:
    """Does this thread's share from the front, and then helps with the others from the back."""
    threads, task, environment = pool["threads"], pool["task"], pool["environment"]
    for turn in loop(threads):
        share, is_own = pool.at("shares", (thread + turn) % threads, 0), turn == 0
        left = Var(share.atomic_load())
        for _ in while_true(lambda: left & 0xFFFFFFFF < left >> 32):
            with when(share.compare_exchange(left, left + where(is_own, 1, -(1 << 32)))):
                call(task, where(is_own, left & 0xFFFFFFFF, (left >> 32) - 1), environment)
            left.set(share.atomic_load())


@routine
def _serve(address: Value) -> None:
    pool = Ref.to(address, _POOL)
    call("fesetenv", pool["float_mode"])
    thread, seen = pool.at("numbered").atomic_add(1) + 1, Var(0)
    for _ in while_true(lambda: True):
        _await_job(pool, lambda: pool.at("job").atomic_load() == seen)
        seen.set(pool.at("job").atomic_load())
        pool.at("working").atomic_add(1)
        with when(pool.at("is_open").atomic_load() != 0), when(thread < pool["threads"]):
            _work(pool, thread)
        pool.at("working").atomic_add(-1)


def _await_job(pool: Ref, has_none: Callable[[], Value]) -> None:
    bedtime = _now() + _STAY_AWAKE
    _spin_while(lambda: (_now() < bedtime) & has_none())
    with when(has_none()), _locked(pool["sleep_mutex"]):
        pool.at("sleepers").atomic_add(1)
        for _ in while_true(has_none):
            call("pthread_cond_wait", pool["wake"], pool["sleep_mutex"])
        pool.at("sleepers").atomic_add(-1)


def _spin_while(condition: Callable[[], Value]) -> None:
    """Now and then it offers the core to whatever else wants it."""
    turns = Var(0)
    for _ in while_true(condition):
        for _ in range(4):
            instruction_set().pause()
        turns += 1
        with when(turns % 128 == 0):
            call("sched_yield")


def _now() -> Any:
    moment = scratch(np.int64, 2)
    call("clock_gettime", np.int32(time.CLOCK_MONOTONIC), moment)
    return moment[0] * 10**9 + moment[1]
