"""How much of a GPU JAX's allocator takes, and how much of that a plan may use.

JAX reads its share from the environment when anything first uses it, and never again.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jaxinfer.errors import ConfigError
from jaxinfer.platform import machine
from jaxinfer.platform.targets import TARGETS, Target

# The share's new name and its old one. Setting both is an error.
_SHARE, _OLD_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_SHARE, _COMMAND_SHARE, _MOST_SHARE = 0.75, 0.9, 0.95
_OUTSIDE_BYTES = 2 * 2**30  # for CUDA's context, modules and graphs, and NCCL's buffers
_ROUNDING = 64 * 2**20  # of the memory in use, so that a stray array does not change a plan

_is_owner = _has_budget = False
_ours: dict[str, str] = {}  # the variables that the user did not set


def own_process() -> None:
    """For a command, whose process has no other use for a GPU. It must come before JAX starts."""
    global _is_owner
    _is_owner = True
    configure()


def budget_elsewhere() -> None:
    """The caller fits models together, so a plan no longer depends on which are loaded."""
    global _has_budget
    _has_budget = True


def is_owner() -> bool:
    return _is_owner


def is_jax_running() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")  # every public way to ask would start it
    return bool(bridge and bridge.backends_are_initialized())


def configure() -> None:
    if is_jax_running():
        return
    # XLA would pin no more than 64 GiB for a GPU. It takes only what is used.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(machine.total_memory() // 2**30))
    if (_budget() or _is_owner) and not _share_in(os.environ) and (share := _wanted_share()):
        os.environ[_SHARE] = _ours[_SHARE] = str(share)


def given_environment() -> dict[str, str]:
    """Without the share that we chose, for a process that is to choose its own."""
    return {name: value for name, value in os.environ.items() if _ours.get(name) != value}


def available_memory(gpu: Any) -> int:
    """What JAX has reserved there, less its arrays, such as those of another model."""
    import jax  # the rest of this module runs before it is wanted

    jax.device_put(0, gpu)  # it reserves at its first allocation
    stats = gpu.memory_stats() or {}
    if not (limit := stats.get("bytes_limit") or _budget() or _unified_memory(gpu.device_kind)):
        raise ConfigError(f"JAX does not report the memory of {gpu}: set JAXINFER_VRAM_BUDGET_MIB")
    if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0"):
        # It settles for less beside another process. Since jax 0.12 it may also grow, until
        # nothing is left for CUDA's graphs.
        limit = min(limit, stats.get("pool_bytes") or limit)
    used = 0 if _has_budget else stats.get("bytes_in_use", 0)
    free = limit - used // _ROUNDING * _ROUNDING
    return min(free, _budget() or free)


def host_memory() -> int:
    """All of it, less a trainer's arrays, by sixteenths so that a plan does not drift.

    Those are floats. Our pools and packed weights are not, and take memory only as they are used.
    """
    import jax

    total, arrays = machine.total_memory(), [] if _is_owner else jax.live_arrays("cpu")
    used = sum(x.nbytes for x in arrays if jax.numpy.issubdtype(x.dtype, jax.numpy.floating))
    return total - (used - used % (total // 16))


def _unified_memory(name: str) -> int | None:
    """A GPU that uses the host's memory may report none."""
    is_unified = any(its.shares_memory and its.name == name for its in TARGETS.values())
    return int(_JAX_SHARE * machine.total_memory()) if is_unified else None


def command_memory(target: Target) -> int:
    """What a command would have of it, if it is idle."""
    total = target.memory
    usual = _JAX_SHARE if target.shares_memory else _command_share(total)
    share = float(_share_in(given_environment()) or usual)
    return min(total, _budget() or int(total * share))


def _wanted_share() -> float | None:
    """It holds for all GPUs alike. The plan keeps to a budget even if JAX cannot be made to."""
    sizes, budget = _gpu_sizes(), _budget()
    if None in sizes:  # the host may need the rest
        return None if budget else _JAX_SHARE
    known = [size for size in sizes if size]
    if budget:
        return min(_MOST_SHARE, budget / max(known)) if known else None
    return min(map(_command_share, known), default=_COMMAND_SHARE)


def _command_share(total: int) -> float:
    return max(_JAX_SHARE, min(_COMMAND_SHARE, 1 - _OUTSIDE_BYTES / total))


def _share_in(environment: Mapping[str, str]) -> str | None:
    return environment.get(_SHARE) or environment.get(_OLD_SHARE)


def _budget() -> int | None:
    text = os.environ.get("JAXINFER_VRAM_BUDGET_MIB", "").strip()
    if text and not (text.isascii() and text.isdigit() and int(text)):
        raise ConfigError(f"JAXINFER_VRAM_BUDGET_MIB is {text!r}, not a positive whole number")
    return int(text) * 2**20 if text else None


def _gpu_sizes() -> list[int | None]:
    """None for one without a size, as when it uses the host's memory. Empty with no driver."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError):
        sizes = subprocess.run(query, capture_output=True, text=True).stdout.split()
        return [None if mebibytes == "[N/A]" else int(mebibytes) * 2**20 for mebibytes in sizes]
    return []
