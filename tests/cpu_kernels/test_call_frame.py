"""Our description of XLA's call frame, against the header that the installed jaxlib ships."""

import re
from pathlib import Path

import cffi
import jax
import jaxlib
import numpy as np
import pytest

from jaxinfer.cpu_kernels import call_frame, isa
from jaxinfer.cpu_kernels.ffi import Call, InPlace, Region
from jaxinfer.cpu_kernels.language import loop

HEADER = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
STRUCTS = {
    "XLA_FFI_CallFrame": call_frame.CALL_FRAME,
    "XLA_FFI_Buffer": call_frame.BUFFER,
    "XLA_FFI_Array": call_frame.ARRAY,
    "XLA_FFI_Metadata": call_frame.METADATA,
    "XLA_FFI_Metadata_Extension": call_frame.EXTENSION,
}


@pytest.fixture(scope="module")
def header():
    """cffi reads C, but not the preprocessor's part of it."""
    text = re.sub(r"(?s)#ifdef __cplusplus.*?#endif", "", HEADER.read_text().replace("\\\n", ""))
    text = re.sub(r"(?m)^#(?!define XLA_FFI_API_M).*", "", text)
    text = re.sub(r"XLA_FFI_DEFINE_STRUCT_TRAITS\(\s*(\w+),[^)]*\)", r"typedef struct \1 \1", text)
    parsed = cffi.FFI()
    parsed.cdef(re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1_", text))
    return parsed


def assert_alike(header, theirs, ours):
    assert ours.itemsize == header.sizeof(theirs)
    if theirs.kind == "struct":
        assert list(ours.names) == [name for name, _ in theirs.fields]
        for name, field in theirs.fields:
            assert ours.fields[name][1] == field.offset
            assert_alike(header, field.type, ours[name])


@pytest.mark.parametrize("name", STRUCTS)
def test_every_field_is_where_the_header_has_it(header, name):
    assert_alike(header, header.typeof(name), STRUCTS[name])


def test_the_constants_are_the_headers(header):
    theirs = header.dlopen(None)
    assert theirs.XLA_FFI_Extension_Metadata == call_frame.METADATA_EXTENSION
    assert call_frame.API_VERSION[0] == theirs.XLA_FFI_API_MAJOR
    assert call_frame.API_VERSION[1] <= theirs.XLA_FFI_API_MINOR


def test_each_kind_of_argument_reaches_a_kernel_through_xla():
    def kernel(matrix, first, second, count, factor, offset, known, out, changed):
        for n in loop(count):
            out[n] = matrix[n, matrix.shape[1] - 1] * factor + offset + known
            changed[n] += first[n] - second[n]

    def run(matrix, slab, count, changed):
        like, out = jax.ShapeDtypeStruct((2,), np.int32), jax.ShapeDtypeStruct((2,), np.float32)
        regions = Region(slab, 8, like), Region(slab, 0, like)
        scalars = count, np.float32(-0.5), np.int64(-7), 100
        call = Call(isa.available()[0], kernel, matrix, *regions, *scalars, out, InPlace(changed))
        assert len(call.operands) == 4
        return call.run()

    matrix, slab = np.float32([[1, 2, 3], [4, 5, 6]]), np.int32([1, 2, 30, 50]).view(np.uint8)
    out, changed = jax.jit(run)(matrix, slab, np.int32(2), np.int32([1000, 2000, 3000]))
    assert out.tolist() == [91.5, 90]
    assert changed.tolist() == [1029, 2048, 3000]
