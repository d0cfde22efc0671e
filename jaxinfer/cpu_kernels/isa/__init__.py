"""The instruction sets, and which of them a CPU runs."""

import ctypes
import os
import platform
import sys
from functools import cache
from typing import cast

from llvmlite import binding

from jaxinfer.cpu_kernels.isa import arm, x86
from jaxinfer.cpu_kernels.isa.portable import InstructionSet
from jaxinfer.cpu_kernels.language import target
from jaxinfer.errors import ConfigError

__all__ = ["INSTRUCTION_SETS", "InstructionSet", "available", "choose", "instruction_set"]

INSTRUCTION_SETS = {"x86_64": x86.SETS, "aarch64": arm.SETS}  # slowest first


def instruction_set() -> InstructionSet:
    """That which is being compiled for."""
    return cast(InstructionSet, target())


def host_architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


@cache
def host_features() -> tuple[str, ...]:
    """LLVM does not detect the two that we use of Arm's."""
    if host_architecture() != "aarch64":
        return tuple(name for name, has in sorted(binding.get_host_cpu_features().items()) if has)
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        found = [_sysctl(libc, f"hw.optional.arm.FEAT_{name}") for name in ("DotProd", "I8MM")]
    else:  # bits of AT_HWCAP and AT_HWCAP2
        found = [libc.getauxval(16) & 1 << 20, libc.getauxval(26) & 1 << 13]
    return tuple(name for name, has in zip(["dotprod", "i8mm"], found, strict=True) if has)


def _sysctl(libc: ctypes.CDLL, name: str) -> int:
    value, size = ctypes.c_int(0), ctypes.c_size_t(4)
    libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return value.value


def available() -> list[InstructionSet]:
    """Those that this CPU runs, slowest first."""
    known = INSTRUCTION_SETS.get(host_architecture(), [])
    return [isa for isa in known if set(isa.features) <= set(host_features())]


def choose() -> InstructionSet:
    by_name = {isa.name: isa for isa in available()}
    if not by_name:
        raise ConfigError(
            f"the CPU kernels are for x86-64 and 64-bit Arm, not {host_architecture()}; "
            'engine.kernels = "reference" needs none, but is slow'
        )
    # Only AMD's CPUs, which alone have SSE4a, multiply bfloat16 faster than float32.
    is_amd = "sse4a" in host_features()
    usual = [name for name, isa in by_name.items() if is_amd or not isa.multiplies_bfloat16]
    name = os.environ.get("JAXINFER_CPU_ISA") or usual[-1]
    if name not in by_name:
        raise ConfigError(f"JAXINFER_CPU_ISA is {name!r}, but this CPU runs {', '.join(by_name)}")
    return by_name[name]
