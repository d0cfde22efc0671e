"""Downloads from the Hugging Face Hub, into the hub library's own cache.

That library finds the user's token, and honours HF_HUB_OFFLINE.
"""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from jaxinfer.converters.files import FOREIGN_SUFFIXES, MERGES, needs_merges, refuse_adapter
from jaxinfer.converters.gguf.splits import part_names
from jaxinfer.converters.safetensors.shards import INDEX, shard_names
from jaxinfer.errors import ModelError, OutOfReach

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


def fetch_small_files(name: str) -> Path:
    """The folder with the model's config and tokenizer, which may also be in the one above it."""
    is_nested = HubId.parse(name).folder.name
    folder = _fetch(name, SMALL_FILES, SMALL_FILES if is_nested else [], bar=_NoBar)
    if any(needs_merges(home) for home in (folder, folder.parent)):
        _fetch(name, [MERGES], [MERGES] if is_nested else [], bar=_NoBar)
    return folder


def list_files(name: str) -> list[PurePosixPath]:
    """All of the model's repository."""
    repository, revision, _ = HubId.parse(name)
    with _explained(name):
        return [*map(PurePosixPath, huggingface_hub.list_repo_files(repository, revision=revision))]


def fetch_file(name: str, file: str) -> Path:
    """A file of the model's folder."""
    repository, revision, _ = hub_id = HubId.parse(name)
    with _explained(name):
        path = str(hub_id.folder / file)
        return Path(huggingface_hub.hf_hub_download(repository, path, revision=revision))


def _fetch_safetensors(name: str) -> Path:
    folder = _fetch(name, _SAFETENSORS)
    others = [glob.escape(n) for n in shard_names(folder) if not (folder / n).exists()]
    if others:
        _fetch(name, others)
    if missing := [shard for shard in shard_names(folder) if not (folder / shard).exists()]:
        raise OutOfReach(f"the Hugging Face Hub did not provide {missing[0]}, a shard of {name}")
    return folder


def _fetch(name: str, patterns: list[str], above: list[str] | None = None, bar: Any = None) -> Path:
    repository, revision, _ = hub_id = HubId.parse(name)
    folder = PurePosixPath(glob.escape(str(hub_id.folder)))
    wanted = [folder / p for p in patterns] + [folder.parent / p for p in above or []]
    with _explained(name):
        root = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(map(str, wanted)), tqdm_class=bar
        )
    return Path(root) / hub_id.folder


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of the hub library, its HTTP client and the file system
        raise OutOfReach(
            f"{name} is not a local path, and the Hugging Face Hub did not provide it: "
            + _reason(error)
        ) from None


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
