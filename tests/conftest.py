import ctypes
import gc
import inspect
import io
import logging
import os
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.support.hosts import running_sshd
from tests.support.programs import find_program

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

jax.config.update("jax_num_cpu_devices", 4)  # for ranks

# A shell starts a background job with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow cases")


def is_exhaustive(item):
    tests = (mark.kwargs.get("when", lambda: True) for mark in item.iter_markers("exhaustive"))
    return any(
        when(*(item.callspec.params[name] for name in inspect.signature(when).parameters))
        for when in tests
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive") and jax.default_backend() == "cpu":
        slow = [item for item in items if is_exhaustive(item)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_configure(config):
    """A run starts with a cold cache, which its workers and their children share."""
    if not hasattr(config, "workerinput"):
        os.environ["JAXINFER_CACHE"] = folder = tempfile.mkdtemp(prefix="jaxinfer-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_collection_finish():
    gc.freeze()  # or the collector walks torch, transformers and JAX again and again
    gc.set_threshold(50_000)
    # glibc would map and clear each large array anew. Servers and workers keep its defaults.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 128 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 512 * 2**20)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for name in mark.args:
            find_program(name)


@pytest.fixture(scope="session")
def cache():
    return Path(os.environ["JAXINFER_CACHE"])


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warm(monkeypatch):
    """Within it, no model can be built."""
    from jaxinfer.runtime.sharding import Sharding

    @contextmanager
    def within():
        with monkeypatch.context() as patch:
            patch.setattr(Sharding, "shard", None)
            yield

    return within


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """It has me/model, and comes with caches of its own."""
    from tests.support.hub import serving

    with serving(tiny, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def sshd(tmp_path):
    with running_sshd(tmp_path) as reached:
        yield reached


@pytest.fixture(scope="session")
def data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test files are not in ../shared/data")
    return folder


def downloaded(name, *more):
    """The folder of a real model."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors", *more]))
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip(f"the hub does not provide {name}")


@pytest.fixture(scope="session")
def smollm():
    return downloaded(SMOLLM)


@pytest.fixture(scope="session")
def shakespeare(data, smollm):
    """300 of SmolLM2's tokens."""
    from tokenizers import Tokenizer

    text = (data / "text" / "tinyshakespeare-head.txt").read_text()[:3000]
    return Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids[:300]


@pytest.fixture(scope="session")
def smollm_logits(smollm, shakespeare):
    from tests.support.oracle import load_oracle, oracle_logits

    return oracle_logits(load_oracle(smollm), shakespeare)


@pytest.fixture(scope="session")
def smollm_gguf(smollm, tmp_path_factory):
    """In float16."""
    from tests.support.gguf_files import Type, save_gguf

    path = save_gguf(smollm, tmp_path_factory.mktemp("gguf") / "f16.gguf", Type.F16, pre="smollm")
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def llama_convert():
    from tests.support.llama_converter import running

    with running() as convert:
        yield convert


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random llama, with a byte-level tokenizer and a chat template."""
    from tests.support.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama")


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "copy"))


@pytest.fixture(scope="session")
def llm(tiny):
    import jaxinfer

    with jaxinfer.load(tiny, engine={"precision": "exact"}) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    from tests.support.scripted import save_scripted

    return save_scripted(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture(scope="session")
def reciter(scripted):
    import jaxinfer

    with jaxinfer.load(scripted) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def poolers(tmp_path_factory):
    """The folder of a tiny random model for each task that pools."""
    from tests.support.poolers import save_classifier, save_embedder

    root = tmp_path_factory.mktemp("poolers")
    return {
        "embed": save_embedder(root / "embed", "bert"),
        "rerank": save_classifier(root / "rerank", "bert", ["relevant"]),
        "classify": save_classifier(root / "classify", "bert", ["bad", "good"]),
    }


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of each vision family's model."""
    from tests.support.vision import FAMILIES, save_seeing

    root = tmp_path_factory.mktemp("seeing")
    return {family: save_seeing(root / family, family) for family in FAMILIES}


@pytest.fixture(scope="session")
def jfk(data):
    from tests.support.speech import read_wav

    return read_wav(data / "audio" / "jfk.wav")


@pytest.fixture(autouse=True)
def log_level():
    """A test's `logging.level` must not decide what the next one finds in the log."""
    level = logging.getLogger("jaxinfer").level
    yield
    logging.getLogger("jaxinfer").setLevel(level)


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the CLI, and gives its exit status, stdout and stderr."""
    from jaxinfer.cli import main

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def hasty(monkeypatch):
    """Halves the time that XLA takes, for tests that compile many programs to run each briefly."""
    from jaxinfer.runtime import compiler

    if "--xla_backend_optimization_level=0" in os.environ.get("XLA_FLAGS", ""):
        return  # other options would only keep the test from sharing programs
    usual = compiler.compiler_options
    haste = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    monkeypatch.setattr(compiler, "compiler_options", lambda plan: usual(plan) | haste)


@pytest.fixture
def compiler_work():
    """What JAX itself reports having traced, lowered or compiled."""
    seen = []

    def listen(name, *_, **__):
        if "/compile/" in name:
            seen.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
