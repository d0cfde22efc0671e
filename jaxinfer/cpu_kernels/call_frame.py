"""What XLA gives an FFI handler. The structures are those of xla/ffi/api/c_api.h in jaxlib."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxinfer.cpu_kernels.language import Int, Ref, Value, Var, when

API_VERSION = 0, 3
METADATA_EXTENSION = 1

_SIZE = _POINTER = np.uintp
_ENUM = np.int32


def _struct(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


def _extensible(**fields: Any) -> np.dtype[Any]:
    return _struct(struct_size=_SIZE, extension_start=_POINTER, **fields)


_TYPE_ID = _struct(type_id=np.int64)
_VERSION = _extensible(major_version=np.int32, minor_version=np.int32)
METADATA = _struct(
    struct_size=_SIZE, api_version=_VERSION, traits=np.uint32, state_type_id=_TYPE_ID
)
EXTENSION = _struct(
    extension_base=_struct(struct_size=_SIZE, type=_ENUM, next=_POINTER), metadata=_POINTER
)
BUFFER = _extensible(dtype=_ENUM, data=_POINTER, rank=np.int64, dims=_POINTER)
ARRAY = _struct(dtype=_ENUM, size=_SIZE, data=_POINTER)
CALL_FRAME = _extensible(
    api=_POINTER,
    ctx=_POINTER,
    stage=_ENUM,
    args=_extensible(size=np.int64, types=_POINTER, args=_POINTER),
    rets=_extensible(size=np.int64, types=_POINTER, rets=_POINTER),
    attrs=_extensible(size=np.int64, types=_POINTER, names=_POINTER, attrs=_POINTER),
    future=_POINTER,
)


class CallFrame:
    def __init__(self, address: Value) -> None:
        self._frame = Ref.to(address, CALL_FRAME)

    def execution(self) -> Iterator[None]:
        """A branch for real calls. XLA also calls a handler to ask which API it was made for."""
        first, is_real = self._frame["extension_start"], Var(True)
        with when(first != 0):
            extension = Ref.to(first, EXTENSION)
            with when(extension["extension_base", "type"] == METADATA_EXTENSION):
                _describe(Ref.to(extension["metadata"], METADATA))
                is_real.set(False)
        with when(is_real):
            yield

    def data(self, kind: str, index: Int) -> Value:
        """The address of a buffer among "args" or "rets"."""
        return Ref.to(self._entry(kind, index), BUFFER)["data"]

    def words(self) -> Ref:
        """The only attribute, which is an array of int64."""
        return Ref.to(Ref.to(self._entry("attrs", 0), ARRAY)["data"], np.int64, None)

    def _entry(self, kind: str, index: Int) -> Value:
        return Ref.to(self._frame[kind, kind], _POINTER, None)[index]


def _describe(metadata: Ref) -> None:
    version = metadata["api_version"]
    version["struct_size"], version["extension_start"] = _VERSION.itemsize, 0
    version["major_version"], version["minor_version"] = API_VERSION
    metadata["traits"] = metadata["state_type_id", "type_id"] = 0
