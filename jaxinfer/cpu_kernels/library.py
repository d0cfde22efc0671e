"""The compiled routines: in this process, and beside the executables in the user's cache."""

import ctypes
import re
import threading
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import msgspec

from jaxinfer.cpu_kernels import isa, llvm
from jaxinfer.cpu_kernels.language import Symbol
from jaxinfer.platform import private_files
from jaxinfer.platform.fingerprint import source_digest
from jaxinfer.platform.storage import cache_folder, digest


class Compiled(NamedTuple):
    code: bytes  # an object file
    callees: list[str]


_lock = threading.RLock()
_compiled: dict[str, Compiled] = {}  # with each, all that it calls


def build(symbol: Symbol) -> None:
    """Compiles it and its callees, but for those that are stored."""
    with _lock:
        if not _load(symbol.name):
            module = symbol.trace()
            for callee in module.callees.values():
                build(callee)
            _compiled[symbol.name] = Compiled(llvm.compile(module), list(module.callees))
            _save(symbol.name)


def register(name: str) -> bool:
    """Makes a handler known to XLA. False if it has yet to be built."""
    with _lock:
        if is_built := _load(name):
            _register(name)
        return is_built


def with_callees(name: str) -> dict[str, bytes]:
    """The object files that a built routine needs, each after those that it calls."""
    code, callees = _compiled[name]
    return dict(pair for callee in callees for pair in with_callees(callee).items()) | {name: code}


def store_handlers(program: str) -> list[str]:
    """The names of those that a program's text calls, which a later process can now `register`."""
    handlers = sorted(set(re.findall(r'custom_call_target="(jaxinfer_\w+)"', program)))
    for name in {name for handler in handlers for name in with_callees(handler)}:
        if not _path(name).exists():  # the cache has been pruned or changed since it was built
            _save(name)
    return handlers


def _path(name: str) -> Path:
    key = digest(name, source_digest(), llvm.VERSION, isa.host_features())
    return cache_folder("executables") / key


def _save(name: str) -> None:
    private_files.write(_path(name), msgspec.msgpack.encode(_compiled[name]))


def _load(name: str) -> bool:
    if name not in _compiled and (payload := private_files.read(_path(name))):
        stored = msgspec.msgpack.decode(payload, type=Compiled)
        if all(map(_load, stored.callees)):
            _compiled[name] = stored
    return name in _compiled


@cache
def _address(name: str) -> int:
    code, callees = _compiled[name]
    return llvm.link(name, code, {callee: _address(callee) for callee in callees})


@cache
def _register(name: str) -> None:
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_address(name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
