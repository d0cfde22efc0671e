"""Loading the compiled kernels, and asking them what this CPU can run."""

import ctypes
import itertools
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

import jaxinfer
from jaxinfer.errors import ConfigError

_HANDLERS = ["project", "embed", "attend", "rms_norm", "rotate", "draw", "reserve"]
_HANDLERS += ["convolve", "delta_rule", "route", "mix_experts", "adapt", "project_heads"]


class Unavailable(Exception):
    pass


class InstructionSet(NamedTuple):
    number: int
    name: str
    lanes: int


def library_path() -> Path | None:
    candidates = (Path(folder) / "jaxinfer_cpu.ffi.so" for folder in jaxinfer.__path__)
    return next((path for path in candidates if path.exists()), None)


@cache
def library() -> ctypes.CDLL:
    path = library_path()
    if path is None:
        raise Unavailable(
            "jaxinfer was installed without its CPU kernels. "
            "Install a C++ compiler (GCC or Clang), then reinstall jaxinfer."
        )
    try:
        loaded = ctypes.CDLL(str(path))
        handlers = {name: loaded[name] for name in (f"jaxinfer_{h}" for h in _HANDLERS)}
    except (OSError, AttributeError) as error:
        raise Unavailable(f"the CPU kernels do not load ({error}). Reinstall jaxinfer.") from None
    loaded.jaxinfer_isa_name.restype = loaded.jaxinfer_format_name.restype = ctypes.c_char_p
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return loaded


def instruction_sets() -> list[InstructionSet]:
    """Those that this CPU runs, slowest first."""
    lib = library()
    names = itertools.takewhile(bool, map(lib.jaxinfer_isa_name, itertools.count()))
    return [InstructionSet(i, n.decode(), lib.jaxinfer_isa_lanes(i)) for i, n in enumerate(names)]


def choose_instruction_set() -> InstructionSet:
    available = {isa.name: isa for isa in instruction_sets()}
    name = os.environ.get("JAXINFER_CPU_ISA") or list(available)[-1]
    if name not in available:
        raise ConfigError(f"JAXINFER_CPU_ISA is {name!r}, but this CPU runs {', '.join(available)}")
    return available[name]


@cache
def weight_formats() -> list[str]:
    """The names of the formats that have kernels, by their number."""
    names = map(library().jaxinfer_format_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]
