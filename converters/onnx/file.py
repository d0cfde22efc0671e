"""An ONNX file, with its tensors left on disk.

`onnx.load` would hold all that are stored inline, so they are cut out of the bytes before it runs.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from huggingface_hub import constants
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from jaxinfer.converters.files import (
    FileBytes,
    bytes_of,
    read_bytes,
    refuse_foreign,
    refuse_lfs_pointer,
)
from jaxinfer.converters.watching import note
from jaxinfer.errors import ModelError

_TO_RAW_DATA = (7, 5, 9)  # the field numbers of ModelProto.graph.initializer.raw_data
_NIBBLES = (TensorProto.INT4, TensorProto.UINT4)


@dataclass(frozen=True, eq=False)
class Stored:
    proto: TensorProto
    place: tuple[Path, int] | None = None  # a file and an offset, unless `proto` has the values

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.proto.dims)

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.proto.data_type)

    @property
    def size(self) -> int:
        """In bytes."""
        count = math.prod(self.shape)
        return -(-count // 2) if self.proto.data_type in _NIBBLES else count * self.dtype.itemsize

    def data(self) -> NDArray[np.uint8]:
        if self.place:
            return read_bytes(*self.place, self.size)
        as_raw = numpy_helper.from_array(numpy_helper.to_array(self.proto))
        return np.frombuffer(as_raw.raw_data, np.uint8)

    def read(self) -> NDArray[Any]:
        return self.data().view(self.dtype).reshape(self.shape)


def read_file(path: Path) -> tuple[onnx.ModelProto, dict[str, Stored]]:
    """The model, and its initializers."""
    refuse_lfs_pointer(path)
    try:
        with bytes_of(path) as data:
            cuts: list[range] = []
            model = onnx.load_from_string(_without(data, range(len(data)), _TO_RAW_DATA, cuts))
        if not model.graph.node:
            raise ValueError("it has no graph")
        inline = iter(cuts)
        return model, {t.name: _located(t, path, inline) for t in model.graph.initializer}
    except (ValueError, LookupError, DecodeError) as error:
        refuse_foreign(path)
        raise ModelError(f"{path} is truncated or is not an ONNX file: {error}") from None


def _located(tensor: TensorProto, path: Path, inline: Iterator[range]) -> Stored:
    size = Stored(tensor).size
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"{tensor.name} has a negative size")
    if tensor.HasField("raw_data"):
        if len(cut := next(inline)) != size:
            raise ValueError(f"{tensor.name} has {len(cut)} bytes, and its shape needs {size}")
        return Stored(tensor, (path, cut.start))
    if tensor.data_location != TensorProto.EXTERNAL:
        return Stored(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file, offset = file_beside(path, entries["location"]), int(entries.get("offset", 0))
    if not 0 <= offset <= (available := file.stat().st_size) - size:
        refuse_lfs_pointer(file)
        raise ModelError(
            f"{file} is truncated: it has {available} bytes, "
            f"but {tensor.name} takes {size} from offset {offset}"
        )
    return Stored(tensor, (file, offset))


def file_beside(path: Path, name: str) -> Path:
    """The file that `path` names, which must be in its folder."""
    file = path.parent / name
    hub, folder, parent, real = (
        Path(os.path.realpath(each))  # which, unlike `resolve`, takes a loop of links
        for each in (constants.HF_HUB_CACHE, path.parent, file.parent, file)
    )
    home = hub if folder.is_relative_to(hub) else folder  # a downloaded file is a link to a blob
    if not (parent.is_relative_to(folder) and real.is_relative_to(home)):
        raise ModelError(f"{path} refers to {name}, which is outside its folder")
    note(file)
    if not file.is_file():
        flaw = "a broken link" if file.is_symlink() else "missing"
        raise ModelError(f"{path} refers to {name}, which is {flaw}")
    return file


def _without(data: FileBytes, message: range, fields: tuple[int, ...], cuts: list[range]) -> bytes:
    """A protobuf message with one nested field emptied. `cuts` gets where its contents are."""
    kept, at = bytearray(), message.start
    while at < message.stop:
        start = at
        tag, at = _varint(data, at)
        number, kind = divmod(tag, 8)
        if kind not in (0, 1, 2, 5):
            raise ValueError("it is no protobuf message")
        value, at = _varint(data, at) if kind in (0, 2) else (0, at + (8 if kind == 1 else 4))
        content = range(at, at := at + (value if kind == 2 else 0))
        if at > message.stop:
            raise ValueError(f"a field ends at byte {at} of {len(data)}")
        if kind != 2 or number != fields[0]:
            kept += data[start:at]
            continue
        if not fields[1:]:
            cuts.append(content)
        inner = _without(data, content, fields[1:], cuts) if fields[1:] else b""
        length = [len(inner) >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7)]
        kept += bytes([tag, *length]) + inner
    return bytes(kept)


def _varint(data: FileBytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise ValueError("it ends inside a number")
