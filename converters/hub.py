"""Downloads from the Hugging Face Hub, into the hub library's own cache.

That library finds the user's token, and honours HF_HUB_OFFLINE.
"""

import glob
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from jaxinfer.converters.files import FOREIGN_SUFFIXES, MERGES, needs_merges, refuse_adapter
from jaxinfer.converters.gguf.splits import part_names
from jaxinfer.converters.safetensors.shards import INDEX, shard_names
from jaxinfer.converters.watching import trust
from jaxinfer.errors import ModelError, OutOfReach
from jaxinfer.platform.storage import write_whole

log = logging.getLogger(__name__)

T = TypeVar("T")

SMALL_FILES = [
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "source.spm",
    "vocab.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
]
_SAFETENSORS = ["model*.safetensors", "gptq_model*.safetensors", INDEX, "*-lora/adapter_*"]
_SINGLE_FILES = (".gguf", *FOREIGN_SUFFIXES)
_WAITS = 0.5, 2, 6  # seconds before each further try
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_BROKEN_OFF = "ReadError", "RemoteProtocolError"  # in whichever HTTP client it uses

_commits = ContextVar[dict[tuple[str, str], str] | None]("commits", default=None)


class HubId(NamedTuple):
    """`owner/model@revision:path`, of which the last two parts are optional."""

    repository: str
    revision: str | None
    path: PurePosixPath

    @staticmethod
    def parse(name: str) -> "HubId":
        pinned, _, path = name.partition(":")
        repository, _, revision = pinned.partition("@")
        if path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise ModelError(f"{name} names a path outside its repository")
        return HubId(repository, revision or None, PurePosixPath(path))

    @property
    def is_single_file(self) -> bool:
        return self.path.suffix.lower() in _SINGLE_FILES

    @property
    def folder(self) -> PurePosixPath:
        is_file = self.is_single_file or self.path.suffix.lower() in (".onnx", ".safetensors")
        return self.path.parent if is_file else self.path


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@contextmanager
def one_revision() -> Iterator[None]:
    """Within it, a branch stays at the commit where it was first found."""
    known = _commits.get()
    token = _commits.set({} if known is None else known)
    try:
        yield
    finally:
        _commits.reset(token)


@one_revision()
def fetch_model(name: str) -> Path:
    """Where the file or folder is once it, and only what it needs, has been downloaded."""
    hub_id = HubId.parse(name)
    if hub_id.path.suffix.lower() in FOREIGN_SUFFIXES:
        raise ModelError(f"{name} names a pickle or another runtime's file, which is never read")
    if hub_id.is_single_file:
        parts = [fetch_file(name, part) for part in part_names(hub_id.path.name)]
        return parts[0]
    folder = fetch_small_files(name)
    if hub_id.path.suffix.lower() == ".onnx":
        graph = fetch_file(name, hub_id.path.name)
        _fetch(name, [glob.escape(graph.name) + "*"])  # its external data
        return graph
    if hub_id.path.suffix.lower() == ".safetensors":
        if re.search(r"-\d+-of-\d+$", hub_id.path.stem):  # a shard needs the others
            _fetch_safetensors(name)
        return fetch_file(name, hub_id.path.name)
    is_genai = (folder / "genai_config.json").exists()
    if not is_genai and any(_fetch_safetensors(name).glob("*.safetensors")):
        return folder
    _fetch(name, ["*.onnx*", "*.data", "*.json"] if is_genai else ["model.onnx*", "adapter_*.json"])
    if not any(folder.glob("**/*.onnx" if is_genai else "*.onnx")):
        refuse_adapter(folder, name)
        raise OutOfReach(
            f"{name} has no safetensors or ONNX model there: name a file or folder in it, "
            "as in owner/model:file.gguf or owner/model:onnx/model.onnx"
        )
    return folder


@one_revision()
def fetch_small_files(name: str) -> Path:
    """The folder with the model's config and tokenizer, which may also be in the one above it."""
    is_nested = HubId.parse(name).folder.name
    folder = _fetch(name, SMALL_FILES, SMALL_FILES if is_nested else [], bar=_NoBar)
    if any(needs_merges(home) for home in (folder, folder.parent)):
        _fetch(name, [MERGES], [MERGES] if is_nested else [], bar=_NoBar)
    return folder


def list_files(name: str) -> list[PurePosixPath]:
    """All of the model's repository."""
    return [*map(PurePosixPath, _ask(name, huggingface_hub.list_repo_files))]


def fetch_file(name: str, file: str) -> Path:
    """A file of the model's folder."""
    path = str(HubId.parse(name).folder / file)
    return Path(_ask(name, partial(huggingface_hub.hf_hub_download, filename=path)))


def _fetch_safetensors(name: str) -> Path:
    folder = _fetch(name, _SAFETENSORS)
    others = [glob.escape(n) for n in shard_names(folder) if not (folder / n).exists()]
    if others:
        _fetch(name, others)
    if missing := [shard for shard in shard_names(folder) if not (folder / shard).exists()]:
        raise OutOfReach(f"the Hugging Face Hub did not provide {missing[0]}, a shard of {name}")
    return folder


def _fetch(name: str, patterns: list[str], above: list[str] | None = None, bar: Any = None) -> Path:
    within = HubId.parse(name).folder
    folder = PurePosixPath(glob.escape(str(within)))
    wanted = [folder / p for p in patterns] + [folder.parent / p for p in above or []]
    options = {"allow_patterns": list(map(str, wanted)), "tqdm_class": bar}
    return Path(_ask(name, partial(huggingface_hub.snapshot_download, **options))) / within


def _ask(name: str, request: Callable[..., T]) -> T:
    """`request` takes a repository and a revision."""
    repository, revision, _ = HubId.parse(name)
    commits, key = _commits.get(), (repository, revision or "main")
    commits = {} if commits is None else commits
    trust(home := _home(repository))
    trust(home.resolve())
    try:
        if key not in commits:
            commits[key] = _commit_of(*key)
        return _patiently(partial(request, repository, revision=commits[key]))
    except Exception as error:  # those of the hub library, its HTTP client and the file system
        raise OutOfReach(
            f"{name} is not a local path, and the Hugging Face Hub did not provide it: "
            + _reason(error)
        ) from None


def _home(repository: str) -> Path:
    folder = f"models--{repository.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / folder


def _commit_of(repository: str, revision: str) -> str:
    """If the hub cannot say, it is the last that it gave, which the library's cache keeps."""
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    ref = _home(repository) / "refs" / revision
    try:
        found = _patiently(partial(huggingface_hub.model_info, repository, revision=revision))
    except errors.RevisionNotFoundError:
        raise
    except Exception:
        if not ref.is_file():
            raise
        return ref.read_text().strip()
    with suppress(OSError):  # the cache may be one that others fill
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_whole(ref, str(found.sha).encode())
    return str(found.sha)


def _patiently(request: Callable[[], T]) -> T:
    for wait in _WAITS:
        try:
            return request()
        except Exception as error:
            if not _may_pass(error):
                raise
            log.info("Asking the Hugging Face Hub again in %g s: %s", wait, _reason(error))
        time.sleep(wait)
    return request()


def _may_pass(error: BaseException | None) -> bool:
    """A machine with no network is not kept waiting."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_passing = status in _PASSING_STATUSES or type(error).__name__ in _BROKEN_OFF
    return is_passing or _may_pass(error.__cause__)


def _reason(error: Exception) -> str:
    if huggingface_hub.is_offline_mode():
        return "it has not been downloaded, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "it has no such file"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "it does not exist, or needs a token: set HF_TOKEN, or run `hf auth login`"
    return str(error).strip().partition("\n")[0] or type(error).__name__
