"""Each operation as a call into the native library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from numpy.typing import NDArray

from jaxinfer.errors import ModelError
from jaxinfer.ops.backend import Attending, Pages
from jaxinfer.ops.cpu import native, panels
from jaxinfer.quant import Float8, Floats, Format, Tensor
from jaxinfer.quant.kv import KV_FORMATS


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, np.float32)


def _format_number(matrix: Tensor) -> int:
    return native.weight_formats().index(panels.kernel_format(matrix.format).name)


@dataclass(frozen=True)
class CpuKernels:
    isa: native.InstructionSet
    threads: int
    exact: bool  # otherwise activations are rounded to int8 for products with integer weights

    def describe(self) -> str:
        return f"{self.isa.name} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def layout(self, format: Format, shape: tuple[int, ...]) -> dict[str, ShapeDtypeStruct]:
        kernel = panels.kernel_format(format).name
        if kernel not in native.weight_formats() or shape[1] % panels.block_columns(format):
            raise ModelError(
                f"the CPU kernels cannot multiply {format.name} weights of shape {shape}; "
                'engine.kernels = "reference" can, slowly'
            )
        return panels.layout(format, shape)

    def arrange(self, matrix: Tensor) -> dict[str, NDArray[Any]]:
        parts = matrix.parts | {"panels": panels.interleave(matrix, self.isa.lanes)}
        return {name: parts[name] for name in panels.layout(matrix.format, matrix.shape)}

    def reserve(self, arenas: Sequence[ShapeDtypeStruct]) -> list[Array]:
        return list(jax.ffi.ffi_call("jaxinfer_reserve", arenas)())

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        rows, columns = table.shape
        values = self._call(
            "embed",
            _floats(len(ids), columns),
            [count, ids, table.parts["panels"]],
            format=np.int32(_format_number(table)),
            rows=np.int32(rows),
        )
        return values * table.parts["row_scales"][ids] if "row_scales" in table.parts else values

    def project(self, x: Array, weights: Sequence[Tensor], count: Array) -> list[Array]:
        rounds = not self.exact and not all(isinstance(w.format, Floats | Float8) for w in weights)
        scratch = x.size // 32 * native.library().jaxinfer_chunk_bytes() if rounds else 0
        _, *products = self._call(
            "project",
            [
                ShapeDtypeStruct((scratch,), np.uint8),
                *(_floats(len(x), w.shape[0]) for w in weights),
            ],
            [count, x, *(weight.parts["panels"] for weight in weights)],
            formats=np.array([_format_number(weight) for weight in weights], np.int32),
        )
        return [
            product * weight.parts["row_scales"].T if "row_scales" in weight.parts else product
            for product, weight in zip(products, weights, strict=True)
        ]

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        return self._call(
            "rms_norm", _floats(*x.shape), [count, x, weight], epsilon=np.float32(epsilon)
        )

    def swiglu(self, gate: Array, up: Array, count: Array) -> Array:
        return self._call("swiglu", _floats(*gate.shape), [count, gate, up], aliases={1: 0})

    def rotate(self, x: Array, cos: Array, sin: Array, count: Array) -> Array:
        return self._call("rotate", _floats(*x.shape), [count, x, cos, sin])

    def attend(
        self, q: Array, k: Array, v: Array, arena: Array, pages: Pages, how: Attending
    ) -> tuple[Array, Array]:
        out, arena = self._call(
            "attend",
            [_floats(*q.shape), ShapeDtypeStruct(arena.shape, arena.dtype)],
            [*pages, q, k, v, arena],
            aliases={6: 1},
            format=np.int32(list(KV_FORMATS).index(how.format.name)),
            scale=np.float32(how.scale),
            window=np.int32(how.window or 0),
            soft_cap=np.float32(how.soft_cap or 0),
        )
        return out, arena

    def _call(
        self,
        kernel: str,
        results: Any,
        operands: Sequence[Array],
        aliases: dict[int, int] | None = None,
        **attributes: Any,
    ) -> Any:
        call = jax.ffi.ffi_call(f"jaxinfer_{kernel}", results, input_output_aliases=aliases)
        isa, threads = np.int32(self.isa.number), np.int32(self.threads)
        return call(*operands, isa=isa, threads=threads, **attributes)
