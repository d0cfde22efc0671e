"""The tensors of a folder's safetensors files."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from jaxinfer.converters.files import (
    FOREIGN_SUFFIXES,
    STAND_INS,
    FileBytes,
    bytes_of,
    read_bytes,
    read_json,
    refuse_foreign,
    refuse_lfs_pointer,
)
from jaxinfer.converters.names import INDEX
from jaxinfer.converters.watching import is_there
from jaxinfer.errors import ModelError

_DTYPES: dict[str, Any] = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_DTYPES |= {"U8": np.uint8, "F8_E4M3": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PREVIEWED_BYTES = 2**20
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type not in _DTYPES:
            raise ModelError(f"{self.path}: {self.name} is {self.type}, which is not supported")
        return np.dtype(_DTYPES[self.type])

    def read(self) -> NDArray[Any]:
        """Reads rather than maps, so that memory holds just this tensor."""
        if self.size > _PREVIEWED_BYTES and self.path in STAND_INS:  # only to compare with a copy
            return np.zeros(self.shape, self.dtype)
        return read_bytes(self.path, self.offset, self.size).view(self.dtype).reshape(self.shape)


def list_tensors(source: Path) -> dict[str, Stored]:
    """Of a folder, or of a file together with the shards that an index lists beside it."""
    files = _files(source) if source.is_dir() else [source]
    if source.is_file() and source in (shards := _indexed(source.parent)):
        files = shards
    tensors: dict[str, Stored] = {}
    for stored in (stored for path in files for stored in _tensors_in(path)):
        if (first := tensors.setdefault(stored.name, stored)) is not stored:
            raise ModelError(
                f"{first.path} and {stored.path} both hold {stored.name}: name one file"
            )
    return tensors


def shard_names(folder: Path) -> list[str]:
    """Those that the folder's index lists, if it has one."""
    if not is_there(index := folder / INDEX):
        return []
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} has no weight_map")
    return sorted(set(map(str, weight_map.values())))


def _indexed(folder: Path) -> list[Path]:
    for name in (names := shard_names(folder)):
        if Path(name).name != name or not (folder / name).is_file():
            raise ModelError(
                f"{folder / INDEX} lists the shard {name}, which is not in that folder"
            )
    return [folder / name for name in names]


def _files(folder: Path) -> list[Path]:
    single, listed = folder / "model.safetensors", shard_names(folder)
    if single.exists() and single.name not in listed:  # any index is then left from other files
        return [single]
    if listed:
        return _indexed(folder)
    if files := sorted(p for p in folder.iterdir() if p.suffix.lower() == ".safetensors"):
        return files
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in FOREIGN_SUFFIXES:
            refuse_foreign(path)
    gguf = min((p.name for p in folder.iterdir() if p.suffix.lower() == ".gguf"), default=None)
    hint = f"; to load a GGUF, name the file, as in {folder / gguf}" if gguf else ""
    raise ModelError(f"{folder} has no .safetensors weights{hint}")


def _tensors_in(path: Path) -> list[Stored]:
    """The library's own reader maps the file, and so dies of SIGBUS if that is cut short."""
    refuse_lfs_pointer(path)
    try:
        with bytes_of(path) as data:
            return _listed(path, data)
    except (ValueError, RecursionError) as error:
        refuse_foreign(path)
        raise ModelError(f"{path} is truncated or is not a safetensors file: {error}") from None


def _listed(path: Path, data: FileBytes) -> list[Stored]:
    start = end = 8 + int.from_bytes(data[:8], "little")
    if start > min(len(data), _MAX_HEADER_BYTES):
        raise ValueError(f"it has {len(data)} bytes, and its header would take {start}")
    header = msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    tensors = []
    for name, written in header.items():
        entry = msgspec.json.decode(written, type=_Entry)
        first, last = entry.data_offsets
        tensors.append(Stored(path, name, entry.dtype, entry.shape, start + first, last - first))
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        is_known = tensor.type in _DTYPES
        size = math.prod(tensor.shape) * tensor.dtype.itemsize if is_known else abs(tensor.size)
        if (tensor.offset, tensor.size) != (end, size):
            raise ValueError(f"{tensor.name} does not fill its place")
        end += size
    if end != len(data):
        raise ValueError(f"it has {len(data)} bytes, but its tensors end at {end}")
    return tensors
