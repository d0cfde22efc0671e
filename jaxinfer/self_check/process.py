"""Running a trial in a process of its own, with limits on its time and its memory.

The child reads a pickle on its standard input, and ends when that closes. It reports in lines.
"""

import ctypes
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import IO, NamedTuple

import jax

from jaxinfer.platform.device import Device, Kind, find_device


class Phase(StrEnum):
    STARTING = "starting"
    REFERENCE = "running the reference"
    COMPILING = "compiling"
    RUNNING = "running"


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NO_ROOM = "no room"  # for another process on the device, or for its arrays
    UNKNOWN = "unknown"  # for a reason that is not the kernels'


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""


# It announces each phase, and gives what is wrong, if anything.
Trial = Callable[[Device, Callable[[Phase], None]], str | None]

SECONDS = {Phase.STARTING: 120.0, Phase.REFERENCE: 600, Phase.COMPILING: 600, Phase.RUNNING: 120}
POOL_BYTES = 1200 * 2**20  # which leaves 700 MiB of 2 GB for the CUDA context and the programs
_LACKS_MEMORY = re.compile(r"out.of.memory|failed to allocate|ALLOC_FAILED|MemoryError", re.I)
_ALLOCATOR = re.compile(r"XLA_(PYTHON_)?CLIENT_.*|TF_GPU_ALLOCATOR|JAXINFER_VRAM_BUDGET_MIB")


def run_here(
    trial: Trial, device: Device, report: Callable[[Phase], None] | None = None
) -> Outcome:
    """With no protection from a hang or a crash."""
    phases = [Phase.REFERENCE]

    def enter(phase: Phase) -> None:
        phases.append(phase)
        if report:
            report(phase)

    try:
        fault = trial(replace(device, peers=()), enter)
    except Exception as error:  # whatever tracing, Mosaic or the driver may raise
        return _blamed(phases[-1], _described(error))
    return Outcome(Verdict.FAILED, fault) if fault else Outcome(Verdict.PASSED)


def run_apart(trial: Trial, device: Device) -> Outcome:
    handle = device.handle
    order = pickle.dumps((handle.platform, handle.local_hardware_id, device.kind))
    environment = {key: value for key, value in os.environ.items() if not _ALLOCATOR.fullmatch(key)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with tempfile.TemporaryFile() as errors:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as process; process.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                start_new_session=True,  # Ctrl-C is for us, and must not look like a crash
            )
        except OSError as error:
            return Outcome(Verdict.NO_ROOM, f"no process could be started: {error}")
        try:
            return _watch(child, order + pickle.dumps(trial), errors)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with any ptxas of its own
            with suppress(subprocess.TimeoutExpired):  # the driver may hold on to it
                child.wait(30)
            with suppress(OSError):
                assert child.stdin
                child.stdin.close()


def _watch(child: subprocess.Popen[bytes], order: bytes, errors: IO[bytes]) -> Outcome:
    lines, phase = queue.SimpleQueue[str](), Phase.STARTING

    def relay() -> None:
        assert child.stdin
        assert child.stdout
        with suppress(OSError, ValueError):
            child.stdin.write(order)
            child.stdin.flush()
        with child.stdout:
            for line in child.stdout:
                lines.put(line.decode(errors="replace"))
        lines.put("")

    threading.Thread(target=relay, daemon=True).start()
    try:
        while line := lines.get(timeout=SECONDS[phase]):
            word, _, reason = line.removesuffix("\n").partition(": ")
            if word in list(Verdict):
                return Outcome(Verdict(word), reason)
            phase = Phase(word) if word in list(Phase) else phase
        status = child.wait(SECONDS[phase])
    except (queue.Empty, subprocess.TimeoutExpired):
        return _blamed(phase, f"it was still {phase} after {SECONDS[phase]:g} s")
    if status == -signal.SIGKILL:
        return Outcome(Verdict.UNKNOWN, "it was killed, as when the host runs out of memory")
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 4096))
    last = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    how = f"exited with status {status}" if status >= 0 else f"got signal {-status}"
    return _blamed(phase, f"it {how} while {phase}" + "".join(f": {line:.300}" for line in last))


def _blamed(phase: Phase, reason: str) -> Outcome:
    if phase is Phase.STARTING or _LACKS_MEMORY.search(reason):
        return Outcome(Verdict.NO_ROOM, reason)
    return Outcome(Verdict.UNKNOWN if phase is Phase.REFERENCE else Verdict.FAILED, reason)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def serve() -> None:
    """The child."""
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # for whatever else prints
    try:
        device = _open(*pickle.load(sys.stdin.buffer))
        trial = pickle.load(sys.stdin.buffer)
    except Exception as error:  # JAX raises many kinds when a GPU is taken
        outcome = _blamed(Phase.STARTING, _described(error))
    else:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        # Any line restarts the parent's clock, so the programs that compile late each get its time.
        jax.monitoring.register_event_duration_secs_listener(lambda *_, **__: print(file=reports))
        outcome = run_here(trial, device, lambda phase: print(phase, file=reports))
    print(*outcome, sep=": ", file=reports)
    os._exit(0)


def _end_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(1)


def _open(platform: str, ordinal: int, kind: Kind) -> Device:
    """Only the parent's device, and no more of it than `POOL_BYTES`."""
    if platform == "gpu":
        os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{POOL_BYTES / _gpu_bytes(ordinal):.6f}"
        jax.config.update("jax_cuda_visible_devices", str(ordinal))
    if (handle := find_device(0).handle).platform != platform:
        raise RuntimeError("JAX cannot open the GPU a second time")
    return Device(handle, *kind)


def _gpu_bytes(ordinal: int) -> int:
    """JAX takes its limit as a fraction, and before it can say of what."""
    cuda, device, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_size_t()
    if status := (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        or cuda.cuDeviceTotalMem_v2(ctypes.byref(size), device)
    ):
        raise RuntimeError(f"the CUDA driver gives error {status}")
    return size.value
