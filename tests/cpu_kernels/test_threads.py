import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

from jaxinfer.cpu_kernels import isa
from jaxinfer.cpu_kernels.ffi import Call, InPlace
from jaxinfer.cpu_kernels.language import call, constant, when, while_true
from jaxinfer.cpu_kernels.threads import parallel


def run(kernel, threads, *arguments):
    given = Call(isa.available()[0], kernel, np.int64(threads), *arguments)
    return list(map(np.asarray, given.run()))


def count_runs(threads, count, runs):
    for task in parallel(count, threads):
        runs.at(task).atomic_add(1)


def meet(threads, tiny, arrived, products, names):
    """No task ends until all have begun, so each is on a thread of its own."""
    for task in parallel(threads, threads):
        arrived.at(0).atomic_add(1)
        for _ in while_true(lambda: arrived.at(0).atomic_load() < threads):
            call("sched_yield")
        products[task], names[task] = tiny * tiny, call("gettid", like=constant(0, np.int32))


def meeting(threads):
    results = (jax.ShapeDtypeStruct((threads,), type) for type in (np.float32, np.int32))
    return run(meet, threads, np.float32(1e-20), InPlace(np.zeros(1, np.int32)), *results)[1:]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_each_task_runs_once_whoever_else_is_calling(threads):
    def check(count):
        (runs,) = run(count_runs, threads, np.int64(count), InPlace(np.zeros(2000, np.int32)))
        assert runs.tolist() == [1] * count + [0] * (2000 - count)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(check, [0, 1, 2, 3, 13, 1999] * 20))


def test_the_share_of_a_thread_that_is_held_up_is_taken_by_others():
    def kernel(threads, done):
        for task in parallel(100, threads):
            with when(task == 0):
                for _ in while_true(lambda: done.at(0).atomic_load() < 99):
                    call("sched_yield")
            done.at(0).atomic_add(1)

    assert run(kernel, 2, InPlace(np.zeros(1, np.int32)))[0] == 100


def test_every_thread_flushes_subnormals_as_xlas_own_do():
    products, names = meeting(4)
    assert len(set(names)) == 4
    assert products.tobytes() == np.float32([jax.jit(lambda x: x * x)(1e-20)] * 4).tobytes()


def test_idle_threads_sleep_and_wake_for_the_next_call():
    for _ in range(2):
        workers = [psutil.Process(int(name)) for name in meeting(3)[1][1:]]
        deadline = time.monotonic() + 60
        while any(worker.status() != "sleeping" for worker in workers):
            assert time.monotonic() < deadline
            time.sleep(0.01)
