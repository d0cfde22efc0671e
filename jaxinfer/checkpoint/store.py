"""The checkpoint folder. docs/models.md describes the format."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxinfer.checkpoint.arrays import Tree, cause_of, open_array, restore_tree, save_tree
from jaxinfer.checkpoint.bundle import TABLES, Bundle, ModelInfo, TensorInfo
from jaxinfer.checkpoint.mapped import open_mapped, save_mapped
from jaxinfer.errors import ModelError
from jaxinfer.machine import release_freed_memory
from jaxinfer.quant import Tensor
from jaxinfer.quant.pieces import Piece, take
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.storage import digest, folder_size, published

FORMAT_VERSION = 1
_WITH_TABLES = 2  # the version of a checkpoint that has those, which the first has no place for
_MANIFEST, _TOKENIZER, _TEMPLATE = "manifest.json", "tokenizer.json", "chat_template.jinja"

# Orbax reads and writes a tree at a time, so a shard is what has to fit in memory at once.
_SHARD_BYTES = 64 * 2**20


class NewerFormat(ModelError):
    pass


class _Version(msgspec.Struct):
    jaxinfer_format: int


class _Shard(msgspec.Struct):
    tensors: list[str]
    bytes: int  # of its files, which shows an interrupted copy before Orbax trips over it


class _Manifest(_Version):
    model: ModelInfo
    tensors: dict[str, TensorInfo]
    shards: list[_Shard]  # in weights/0, weights/1, ...
    checksum: str | None = None  # of the values, by which ranks know that they have one model

    def __post_init__(self) -> None:
        held = sorted(name for name in self.tensors if not name.startswith(TABLES))
        if sorted(name for shard in self.shards for name in shard.tensors) != held:
            raise ValueError("its shards do not hold its tensors")


def is_checkpoint(folder: Path) -> bool:
    try:
        msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Version)
    except (OSError, msgspec.DecodeError):
        return (folder / "weights" / "0").is_dir()  # damaged, which reading it will explain
    return True


def write_checkpoint(bundle: Bundle, folder: Path, advance: Callable[[int], None]) -> None:
    """Creates `folder`, whole or not at all. `advance` hears of each tensor written."""
    with published(folder.resolve()) as partial:
        shards, sums = list[_Shard](), list[tuple[str, int]]()

        def besides_tables() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in bundle.read_tensors():
                if not name.startswith(TABLES):
                    yield name, tensor
                    continue
                for key, part in tensor.parts.items():
                    save_mapped(_table_file(partial, name, key), part)
                sums.extend(_sums({name: tensor.parts}))
                advance(1)

        for shard in _in_shards(besides_tables()):
            path = partial / "weights" / str(len(shards))
            save_tree(path, shard)
            sums += _sums(shard)
            shards.append(_Shard(list(shard), folder_size(path)))
            advance(len(shard))
            shard.clear()
            release_freed_memory()
        for name, text in [(_TOKENIZER, bundle.tokenizer_json), (_TEMPLATE, bundle.chat_template)]:
            if text is not None:
                (partial / name).write_bytes(text.encode())
        version = _WITH_TABLES if (partial / "tables").exists() else FORMAT_VERSION
        manifest = _Manifest(version, bundle.info, bundle.tensors, shards, digest(sorted(sums)))
        (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))


def read_checkpoint(folder: Path) -> Bundle:
    try:
        data = (folder / _MANIFEST).read_bytes()
        version = msgspec.json.decode(data, type=_Version).jaxinfer_format
        if version > _WITH_TABLES:
            raise NewerFormat(f"{folder} has checkpoint format {version}: upgrade jaxinfer")
        manifest = msgspec.json.decode(data, type=_Manifest)
        for index, shard in enumerate(manifest.shards):
            if folder_size(folder / "weights" / str(index)) < shard.bytes:
                raise ValueError(f"weights/{index} is missing or truncated")
        tables = {
            name: _open_table(folder, name, info)
            for name, info in manifest.tensors.items()
            if name.startswith(TABLES)
        }
        tokenizer, template = (
            path.read_bytes().decode("utf-8-sig") if path.exists() else None
            for path in (folder / _TOKENIZER, folder / _TEMPLATE)
        )
    except (OSError, ValueError) as error:
        raise _damaged(folder, error) from None

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        # Largest first: its passing copies then come while the reader holds the least.
        for index, shard in sorted(enumerate(manifest.shards), key=lambda pair: -pair[1].bytes):
            path = folder.absolute() / "weights" / str(index)
            try:
                tree = restore_tree(path)
                for name in shard.tensors:
                    parts = {key: np.asarray(part) for key, part in tree.pop(name).items()}
                    yield name, _checked(name, manifest.tensors[name], parts)
            except Exception as error:  # Orbax raises every kind, the bare one included
                raise _damaged(folder, error) from None
            release_freed_memory()
        yield from tables.items()

    homes = {name: n for n, shard in enumerate(manifest.shards) for name in shard.tensors}

    def read_piece(name: str, piece: Piece) -> Tensor:
        if name in tables:
            return take(tables[name], piece)
        info, path = manifest.tensors[name], folder.absolute() / "weights" / str(homes[name])
        try:
            parts = {part: open_array(path, name, part) for part in info.format.parts(info.shape)}
            return take(_checked(name, info, parts), piece)
        except (OSError, ValueError) as error:
            raise _damaged(folder, error) from None

    texts = tokenizer, template
    return Bundle(
        manifest.model, manifest.tensors, read_tensors, *texts, read_piece, manifest.checksum
    )


def checksum(bundle: Bundle) -> str:
    """Of its values. If the manifest lacks one, they are all read."""
    if bundle.checksum:
        return bundle.checksum
    each = (_sums({name: tensor.parts}) for name, tensor in bundle.read_tensors())
    return digest(sorted(pair for pairs in each for pair in pairs))


def _table_file(folder: Path, name: str, part: str) -> Path:
    if not re.fullmatch(r"\d+\.\d+", numbers := name.removeprefix(TABLES)):
        raise ValueError(f"{name} names no shard of a table")
    return folder / "tables" / f"{numbers}.{part}"


def _open_table(folder: Path, name: str, info: TensorInfo) -> Tensor:
    likes = info.format.parts(info.shape).items()
    parts = {key: open_mapped(_table_file(folder, name, key), like) for key, like in likes}
    return Tensor(info.format, info.shape, parts)


def _sums(tree: Tree) -> Iterator[tuple[str, int]]:
    for name, parts in tree.items():
        for key, part in parts.items():
            yield f"{name}.{key}", zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data)


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tree]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = tensor.parts
        size += total_bytes(tensor.parts.values())
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def _checked(name: str, info: TensorInfo, parts: dict[str, Any]) -> Tensor:
    """The kernels trust these shapes."""
    expected = {key: (p.shape, p.dtype) for key, p in info.format.parts(info.shape).items()}
    if {key: (part.shape, np.dtype(part.dtype.name)) for key, part in parts.items()} != expected:
        raise ValueError(f"{name} does not match the manifest")
    return Tensor(info.format, info.shape, {key: parts[key] for key in expected})


def _damaged(folder: Path, error: BaseException) -> ModelError:
    return ModelError(
        f"the checkpoint {folder} is damaged; delete it and convert again: {cause_of(error)}"
    )
