"""What a program launches on a GPU, read from XLA's dump of its thunks and buffers."""

import importlib.util
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import pytest

from jaxinfer.runtime import compiler

needs_cuda_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin") or jax.__version_info__[:2] < (0, 11),
    reason="needs JAX's CUDA plugin: make test-pallas",
)

_CONTAINERS = {"kCommandBuffer", "kConditional", "kDynamicSliceFusion", "kSequential", "kWhile"}


@dataclass(frozen=True)
class Dump:
    program: object
    thunks: str
    buffers: str

    @property
    def kinds(self):
        """How many thunks there are of each kind, such as kWhile."""
        return Counter(re.findall(r"^\s*\d+: (k\w+)", self.thunks, re.MULTILINE))

    @property
    def launches(self):
        """Kernels, library calls, copies and collectives."""
        waits = {kind for kind in self.kinds if kind.endswith("Done")}
        return sum(n for kind, n in self.kinds.items() if kind not in _CONTAINERS | waits)

    @property
    def outermost(self):
        """The kinds of what the host launches one by one. A kCommandBuffer is a CUDA graph."""
        return re.findall(r"^\d+: (k\w+)", self.thunks, re.MULTILINE)


def dumped(compile, **options):
    """`compile()` gives a program, through `compiler.compiler_options`."""
    usual = compiler.compiler_options
    with tempfile.TemporaryDirectory() as folder:
        options["xla_dump_to"] = folder
        with mock.patch.object(compiler, "compiler_options", lambda plan: usual(plan) | options):
            program = compile()
        last = max(Path(folder).glob("*.thunk_sequence.txt")).name.split(".")[0]
        thunks = max(Path(folder).glob(f"{last}.*thunk_sequence*.txt"))  # after any passes
        (buffers,) = Path(folder).glob(f"{last}.*buffer-assignment.txt")
        return Dump(program, thunks.read_text(), buffers.read_text())
