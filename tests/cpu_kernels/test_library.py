"""What is compiled, and what a later process loads."""

import json
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from jaxinfer.cpu_kernels import isa, library, llvm
from jaxinfer.cpu_kernels.ffi import Call, InPlace
from jaxinfer.cpu_kernels.language import routine

START = """
import json, sys
import jaxinfer
from jaxinfer.cpu_kernels.language import Symbol

traced, trace = [], Symbol.trace
Symbol.trace = lambda symbol: traced.append(symbol.name) or trace(symbol)
with jaxinfer.load(sys.argv[1]) as llm:
    replies = [llm.generate([5] * n, max_tokens=3, temperature=0).token_ids for n in (2, 200)]
print(json.dumps([traced, replies]))
"""


def start(model):
    return json.loads(subprocess.check_output([sys.executable, "-c", START, model]))


def test_a_first_start_compiles_what_its_model_needs_once_and_a_warm_one_nothing(tiny, cold_cache):
    traced, replies = start(tiny)
    kinds = [name.removeprefix("jaxinfer_").rpartition("_")[0] for name in traced]
    assert len(set(traced)) == len(traced)
    assert kinds.count("multiply_tile") == kinds.count("paged_attention") == 1
    assert not {"mix_experts", "delta_rule", "adapt", "round_row"} & set(kinds)
    assert start(tiny) == [[], replies]

    library._path(lost := traced[kinds.index("multiply_tile")]).unlink()
    retraced, again = start(tiny)
    assert lost in retraced
    assert again == replies


def test_llvm_is_not_imported_until_a_cpu_needs_it():
    code = "import sys, jaxinfer.api, jaxinfer.cli; sys.exit('llvmlite' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@routine
def double(x):
    x[0] *= 2


def kernel(x):
    double(x)


@pytest.fixture
def handler(cold_cache, monkeypatch):
    """Its name, once it is stored and this process has forgotten it."""
    call = Call(isa.available()[0], kernel, InPlace(np.ones(1, np.float32)))
    monkeypatch.setattr(library, "_compiled", {})
    assert call.run()[0] == 2
    library._compiled.clear()
    return call.symbol.name


def test_a_stored_handler_loads_with_its_callee(handler, cold_cache):
    assert library.register(handler)
    assert len(library.with_callees(handler)) == 2
    assert {path.stat().st_mode & 0o777 for path in cold_cache.glob("executables/*")} == {0o600}


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "it is damaged"),
        (lambda path: path.chmod(0o666), "another user could have written it"),
        (lambda path: path.parent.chmod(0o777), "another user could have written it"),
    ],
)
def test_code_that_cannot_be_trusted_is_not_loaded(handler, caplog, spoil, reason):
    stored = msgspec.msgpack.decode(library._path(handler).read_bytes()[32:], type=library.Compiled)
    spoil(library._path(stored.callees[0]))
    assert not library.register(handler)
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [
        (llvm, "VERSION", "another"),
        (isa, "host_features", lambda: ("sse2",)),
        (library, "source_digest", lambda: "edited"),
    ],
)
def test_nor_is_that_of_another_llvm_cpu_or_source(handler, monkeypatch, module, name, other):
    monkeypatch.setattr(module, name, other)
    assert not library.register(handler)


def test_a_program_stores_its_kernels_again_if_they_were_pruned(handler, cold_cache):
    library.register(handler)
    for path in cold_cache.glob("executables/*"):
        path.unlink()
    assert library.store_handlers(f'custom-call(), custom_call_target="{handler}"') == [handler]
    library._compiled.clear()
    assert library.register(handler)
