"""The Arm kernels on another CPU: JAX runs natively, and hands each call to qemu."""

import atexit
import mmap
import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from jax.experimental import io_callback

from jaxinfer.cpu_kernels import call_frame, library, llvm
from jaxinfer.cpu_kernels.ffi import Call
from jaxinfer.cpu_kernels.isa import INSTRUCTION_SETS
from jaxinfer.cpu_kernels.language import Symbol, call, constant, scratch, when, while_true
from jaxinfer.ops.cpu import CpuKernels

LINKER, QEMU = "aarch64-linux-gnu-ld", "qemu-aarch64"
SETS = {isa.name: isa for isa in INSTRUCTION_SETS["aarch64"]}
# The oldest that has each set, so that any other instruction is a fault.
CPUS = {"portable": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,pauth=off,sve=off"}
SYSTEM, MEMORY_BYTES = "/usr/aarch64-linux-gnu", 2**28
REQUEST = np.dtype([("frame", np.int64), ("file", np.uint8, 256), ("name", np.uint8, 128)])


def serve(descriptor):
    """The guest. It maps our memory, and for each request loads a file and perhaps calls it."""
    word, request, reply = constant(0), scratch(REQUEST), scratch(np.int64, 1)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    reply[0] = call("mmap", 0, MEMORY_BYTES, access, mmap.MAP_SHARED, descriptor, 0, like=word)
    call("write", 1, reply, 8, like=word)
    for _ in while_true(lambda: call("read", 0, request, REQUEST.itemsize, like=word) > 0):
        reply[0] = call("dlopen", request["file"], os.RTLD_NOW | os.RTLD_GLOBAL, like=word)
        with when(request["frame"] != 0):
            call(call("dlsym", reply[0], request["name"], like=word), request["frame"])
        call("write", 1, reply, 8, like=word)
    call("_exit", 0)


class Guest:
    def __init__(self, name):
        self._folder, self._loaded, self._used = tempfile.TemporaryDirectory(), set(), 0
        descriptor = os.memfd_create("guest")
        os.truncate(descriptor, MEMORY_BYTES)
        self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        main = llvm.compile(Symbol(SETS[name], "_start", (), partial(serve, descriptor)).trace())
        libraries = [f"{SYSTEM}/lib/{file}" for file in ("libc.so.6", "libm.so.6")]
        loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
        program = self._link("main", main, loader, f"-rpath-link={SYSTEM}/lib", *libraries)
        self._process = subprocess.Popen(
            [QEMU, "-cpu", CPUS[name], "-L", SYSTEM, program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor],
            bufsize=0,
        )
        atexit.register(self._process.communicate)
        self._base = self._reply()

    def _link(self, name, code, *flags):
        path = Path(self._folder.name, name)
        path.with_suffix(".o").write_bytes(code)
        subprocess.run([LINKER, "-o", path, path.with_suffix(".o"), *flags], check=True)
        return path

    def _reply(self):
        word = int.from_bytes(self._process.stdout.read(8), "little")
        assert word, f"a library did not load, or qemu ended with {self._process.poll()}"
        return word

    def _request(self, name, frame=0):
        file, symbol = f"{self._folder.name}/{name}".encode(), name.encode()
        self._process.stdin.write(
            frame.to_bytes(8, "little") + file.ljust(256, b"\0") + symbol.ljust(128, b"\0")
        )
        self._reply()

    def _put(self, array):
        data, start = np.ascontiguousarray(array).reshape(-1).view(np.uint8), self._used
        self._memory[start : start + data.size] = data
        self._used += data.size + -data.size % 64
        return self._base + start

    def _get(self, address, like):
        data = self._memory[address - self._base :][: like.size * like.dtype.itemsize]
        return data.view(like.dtype).reshape(like.shape).copy()

    def _list(self, type, addresses):
        """Of pointers to structures that point to those."""
        records = np.zeros((len(addresses), 1), type)
        records["data"][:, 0] = addresses
        return self._put(np.array(list(map(self._put, records)), np.uintp))

    def run(self, given, *operands):
        library.build(given.symbol)
        for name, code in library.with_callees(given.symbol.name).items():
            if name not in self._loaded:
                self._link(name, code, "-shared")
                self._request(name)
                self._loaded.add(name)
        self._used = 0
        inputs = list(map(self._put, operands))
        outputs = [
            self._put(np.full(like.size * like.dtype.itemsize, 255, "u1")) for like in given.results
        ]
        for operand, result in given.aliases.items():
            outputs[result] = inputs[operand]
        frame = np.zeros(1, call_frame.CALL_FRAME)
        frame["args"]["args"] = self._list(call_frame.BUFFER, inputs)
        frame["rets"]["rets"] = self._list(call_frame.BUFFER, outputs)
        frame["attrs"]["attrs"] = self._list(call_frame.ARRAY, [self._put(np.int64(given.words))])
        self._request(given.symbol.name, self._put(frame))
        return list(map(self._get, outputs, given.results))


guest = cache(Guest)


@dataclass(frozen=True)
class EmulatedKernels(CpuKernels):
    programs = LINKER, QEMU

    def _call(self, kernel, *arguments):
        given = Call(self.isa, kernel, np.int64(self.threads), *arguments)
        run = partial(guest(self.isa.name).run, given)
        return io_callback(run, given.results, *given.operands, ordered=True)
