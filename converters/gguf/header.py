"""The metadata and tensor list of a GGUF file.

The `gguf` package has a reader, but it makes NumPy views of each vocabulary entry, which takes many
seconds, and it believes any count that a damaged file gives.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from jaxinfer.converters.files import first_bytes, open_file, read_bytes, refuse_foreign
from jaxinfer.errors import ModelError

_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ENTRIES, _MAX_ELEMENTS = 2**17, 2**22
_TYPES = {kind.value: kind for kind in GGMLQuantizationType}
_MAX_TYPES = 1024  # forks of llama.cpp number theirs in the hundreds
_ANOTHER = "use another quantization of the model"
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # rows first, which is the reverse of the file's order
    offset: int

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, rows: slice = slice(None)) -> NDArray[np.uint8]:
        """[rows, bytes]. Reads rather than maps, so that memory holds nothing else."""
        start, stop, _ = rows.indices(self.rows)
        size, offset = (stop - start) * self.row_bytes, self.offset + start * self.row_bytes
        return read_bytes(self.path, offset, size).reshape(stop - start, -1)


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Stored]

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self.metadata:
            if default is _REQUIRED:
                raise ModelError(f"{self.path} lacks the key {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.path}: {key} is not supported: {error}") from None


def read_header(path: Path) -> Header:
    if not first_bytes(path).startswith(b"GGUF"):
        refuse_foreign(path)
        raise ModelError(f"{path} is not a GGUF, ONNX or safetensors file")
    with open_file(path) as file:
        try:
            return _Parser(file).header(path)
        except ValueError as error:
            raise ModelError(f"{path} is truncated or damaged: {error}") from None


def _tensor_type(number: int, tensor: str) -> GGMLQuantizationType:
    if number in _TYPES:
        return _TYPES[number]
    if number < max(_TYPES):
        raise ModelError(f"{tensor} has the type {number}, which llama.cpp has retired: {_ANOTHER}")
    if number < _MAX_TYPES:
        raise ModelError(
            f"{tensor} has the type {number}, which is newer than those that jaxinfer knows: "
            f"upgrade it and the gguf package, or {_ANOTHER}"
        )
    raise ValueError(f"a tensor has the type {number}")


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._at = file, file.seek(0, os.SEEK_END), file.seek(4)

    def header(self, path: Path) -> Header:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"only little-endian GGUF versions 2 and 3 are read, not {version}")
        tensor_count, key_count = self._count(_MAX_ENTRIES), self._count(_MAX_ENTRIES)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._tensor(path) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("its alignment is not a positive number")
        start = self._at + -self._at % alignment
        tensors = {name: Stored(path, name, t, shape, start + at) for name, t, shape, at in entries}
        ends = (tensor.offset + tensor.rows * tensor.row_bytes for tensor in tensors.values())
        if (needed := max(ends, default=0)) > self._size:
            raise ValueError(f"it has {self._size} bytes, but its tensors end at {needed}")
        return Header(path, metadata, tensors)

    def _tensor(self, path: Path) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, rank = self._string(), self._number("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"{name} has {rank} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(rank)]))
        if 0 in shape:
            raise ValueError(f"{name} is empty")
        kind = _tensor_type(self._number("I"), f"{path}: {name}")
        if shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"the rows of {name} are not whole {kind.name} blocks")
        return name, kind, shape, self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._code(kind))
        kind, count = self._number("I"), self._count(_MAX_ELEMENTS)
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        layout = f"<{count}{self._code(kind)}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"it has a value of unknown type {kind}")
        return _SCALARS[kind]

    def _count(self, limit: int) -> int:
        if (count := self._number("Q")) > limit:
            raise ValueError(f"its header gives a count of {count}, and the limit is {limit}")
        return count

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > self._size or len(data := self._file.read(size)) < size:
            raise ValueError("it ends inside its header")
        return data
