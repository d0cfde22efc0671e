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

    @property
    def misplaced(self):
        """What Mosaic could refuse: calls that get a slice in place, and buffers that begin at no
        multiple of 256 bytes within their allocation."""
        offsets = re.findall(r"value: <\d+ (\S+) .*offset=(\d+)\)", self.buffers)
        assert offsets
        kinds = [kind for kind in self.kinds if "Slice" in kind]
        return kinds + [name for name, offset in offsets if int(offset) % 256]


def dumped(compile, **options):
    """`compile()` gives a program or several, through `compiler.compiler_options`."""
    usual = compiler.compiler_options
    with tempfile.TemporaryDirectory() as folder:
        options["xla_dump_to"] = folder
        with mock.patch.object(compiler, "compiler_options", lambda plan: usual(plan) | options):
            program = compile()
        sequences = sorted(Path(folder).glob("*.thunk_sequence*.txt"))  # those after passes win
        thunks = {path.name.split(".")[0]: path.read_text() for path in sequences}
        buffers = (path.read_text() for path in Path(folder).glob("*buffer-assignment.txt"))
        return Dump(program, "\n".join(thunks.values()), "\n".join(buffers))
