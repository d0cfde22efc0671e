"""Which files of a repository make up a model, and fetching just those."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from jaxinfer.config.hub_ids import HubId
from jaxinfer.converters import hub, previews
from jaxinfer.converters.files import FOREIGN_SUFFIXES, MERGES, needs_merges, refuse_adapter
from jaxinfer.converters.names import INDEX, SMALL_FILES, model_name, part_names
from jaxinfer.converters.safetensors.shards import shard_names
from jaxinfer.errors import ModelError, OutOfReach

_SINGLE = "model.safetensors"
_SAFETENSORS = "model*.safetensors", "gptq_model*.safetensors"
_GRAPH_BELOW = "onnx/model.onnx"  # as Optimum and Transformers.js publish it
_USUAL_TAGS = "Q4_K_M", "Q8_0"
_MODULE = re.compile(r"[1-9]\d*_\w+")  # the folder of one of sentence-transformers'
_NO_MODEL = re.compile(r"mmproj|^(mtp|eagle3|dflash)-|^(?!.*q\d).*imatrix", re.IGNORECASE)


def chosen_gguf(name: str, files: hub.Files) -> str:
    """The file that `owner/model` or `owner/model:TAG` means, or else the name as it is."""
    hub_id = HubId.parse(name)
    within = [path for path in files if hub_id.path in path.parents]
    others = (*_SAFETENSORS, "genai_config.json", "model.onnx")
    if any(p.parent == hub_id.path and _matches(p.name, others) for p in within):
        return name
    models = sorted(filter(_is_a_gguf_model, within or files), key=lambda p: (len(str(p)), p))
    tag = "" if within or str(hub_id.path) == "latest" else str(hub_id.path)
    for wanted in [tag] if tag else _USUAL_TAGS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}([-./]|_imat|$)", re.IGNORECASE)
        if tagged := [path for path in models if pattern.search(str(path))]:
            return hub_id.name_of(tagged[0])
    if not models or (len(models) == 1 and not tag):
        return hub_id.name_of(models[0]) if models else name
    tags = sorted({re.split("[-.]", model_name(Path(path)))[-1] for path in models})
    raise ModelError(
        f"{hub_id.repository} has no GGUF tagged {tag or _USUAL_TAGS[0]}: "
        f"name a file or one of {', '.join(tags)}, as in {hub_id.repository}:{tags[0]}"
    )


def _is_a_gguf_model(path: PurePosixPath) -> bool:
    is_first = part_names(path.name)[0] == path.name
    return path.suffix.lower() == ".gguf" and is_first and not _NO_MODEL.search(path.name)


@hub.one_revision()
def fetch_model(name: str) -> Path:
    """Where the file or folder is once it, and only what it needs, has been downloaded."""
    weights, path = _weights_of(name), HubId.parse(name).path
    if path.suffix.lower() == ".gguf":
        path = next(iter(weights))
    elif path / _GRAPH_BELOW in weights:
        path /= _GRAPH_BELOW
    if preview := previews.current():
        return preview.stand_in(name, weights) / path
    hub.download(name, weights)
    return hub.snapshot_of(name) / path


@hub.one_revision()
def is_downloaded(name: str) -> bool:
    return all((hub.snapshot_of(name) / path).exists() for path in _weights_of(name))


@hub.one_revision()
def fetch_small_files(name: str) -> Path:
    """The folder with the model's config and tokenizer, which may also be in the one above it."""
    within = HubId.parse(name).folder
    homes, folder = {within, within.parent}, hub.snapshot_of(name) / within
    hub.download(name, _named(name, SMALL_FILES, homes))
    if any(needs_merges(home) for home in (folder, folder.parent)):
        hub.download(name, _named(name, [MERGES], homes))
    for home in (its for its in homes if (hub.snapshot_of(name) / its / "modules.json").exists()):
        folders = {p.parent for p in hub.list_files(name) if p.parent.parent == home}
        modules = [its for its in folders if _MODULE.fullmatch(its.name)]
        hub.download(name, _named(name, ["config.json", _SINGLE], modules))
    return folder


@hub.one_revision()
def fetch_config(name: str) -> Path:
    hub.download(name, {(path := HubId.parse(name).folder / "config.json"): 0})
    return hub.snapshot_of(name) / path


def _weights_of(name: str) -> hub.Files:
    """It fetches the small files, which say what those are."""
    path = HubId.parse(name).path
    if (suffix := path.suffix.lower()) in FOREIGN_SUFFIXES:
        raise ModelError(f"{name} names a pickle or another runtime's file, which is never read")
    if suffix == ".gguf":
        return _required(name, part_names(path.name))
    folder = fetch_small_files(name)
    if suffix == ".onnx":
        beside = [p.name for p in hub.list_files(name) if p.parent == path.parent]
        return _required(name, [path.name, *(n for n in beside if n.startswith(path.name))])
    if suffix == ".safetensors":
        is_shard = re.search(r"-\d+-of-\d+$", path.stem)  # which needs the others
        return {**(_safetensors(name, folder) if is_shard else {}), **_required(name, [path.name])}
    if (folder / "genai_config.json").exists():
        hub.download(name, _like(name, "*.json"))
        weights = _like(name, "*.onnx*", "*.data")
    else:
        weights = _safetensors(name, folder) or _like(name, "model.onnx*")
        weights = weights or _like(name, f"{_GRAPH_BELOW}*")
    if not weights:
        hub.download(name, _like(name, "adapter_*.json"))
        refuse_adapter(folder, name)
        raise OutOfReach(
            f"{name} has no safetensors or ONNX model there: name a file or folder in it, "
            "as in owner/model:file.gguf or owner/model:onnx/model.onnx"
        )
    return weights


def _safetensors(name: str, folder: Path) -> hub.Files:
    """A repository may have its weights twice, in other shards or another precision."""
    hub.download(name, _like(name, INDEX, "*-lora/adapter_*.json"))
    shards, single = shard_names(folder), _like(name, _SINGLE)
    if not shards or (single and _SINGLE not in shards):
        weights = single or _like(name, *_SAFETENSORS)
    else:
        weights = _required(name, shards)
    return weights and {**weights, **_like(name, "*-lora/adapter_*.safetensors")}


def _required(name: str, names: Iterable[str]) -> hub.Files:
    """In the model's folder. Downloading one that is not listed says why not."""
    folder, files = HubId.parse(name).folder, hub.list_files(name)
    wanted = {folder / n: files.get(folder / n, 0) for n in names if PurePosixPath(n).name == n}
    hub.download(name, {path: 0 for path in wanted if path not in files})
    return wanted


def _named(name: str, names: Iterable[str], folders: Iterable[PurePosixPath]) -> hub.Files:
    files = hub.list_files(name)
    return {path: files[path] for home in folders for n in names if (path := home / n) in files}


def _like(name: str, *patterns: str) -> hub.Files:
    folder = HubId.parse(name).folder
    within = ((p, size) for p, size in hub.list_files(name).items() if folder in p.parents)
    return {p: size for p, size in within if _matches(str(p.relative_to(folder)), patterns)}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
