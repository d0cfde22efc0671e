"""What Pallas cannot express, in Mosaic itself. The interpreter runs none of it."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

TILE = plgpu.Layout.WGMMA
THREADS = 128  # of a warpgroup
_VECTOR_BYTES = 16


def shift_pairs(words: Array, places: int) -> Array:
    """Shifts each register of two words as a whole: one instruction, where words take three."""

    def shift(pair: Any) -> Any:
        whole = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
        operation = arith.shli if places > 0 else arith.shrui
        moved = operation(vector.bitcast(whole, pair), mgpu.c(abs(places), whole))
        return vector.bitcast(pair.type, moved)

    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=TILE)
    inline = plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)
    return inline(lambda _, tile: tile._pointwise(shift))(words)


def widen_nibbles(words: Array, byte: int) -> Array:
    """That byte of each register of two words, from two E2M1 to float16. Only Blackwell can."""

    def nibbles(pair: Any) -> Any:
        every = vector.bitcast(ir.VectorType.get((4,), ir.IntegerType.get_signless(8)), pair)
        own = mgpu.utils.vector_slice(every, slice(byte, byte + 1))
        return vector.bitcast(ir.VectorType.get((2,), ir.Float4E2M1FNType.get()), own)

    def widen(_: Any, tile: Any) -> Any:
        """A byte at a time, as CUDA 12 miscompiles the conversion of more."""
        codes = tile._pointwise(nibbles, output_is_signed=None, restrict_bitwidth=False)
        return codes.astype(ir.F16Type.get())

    result = plgpu.ShapeDtypeStruct(words.shape, jnp.float16, layout=TILE)
    return plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)(widen)(words)


def as_left_operand(tile: Array) -> Array:
    """For `mma`, in 16 bits. Each thread has the right registers already, in the right order."""
    layout = plgpu.Layout.MMA_LHS(tile.dtype)

    def relabel(_: Any, tile: Any) -> Any:
        tile = mgpu.optimization_barrier(tile)  # or MLIR would see a copy, and drop it
        registers = tile.registers.reshape(layout.to_mgpu().registers_shape(tile.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(TILE,), return_type=result)(relabel)(tile)


def copy_rows(source: Any, target: Any, rows: Any) -> None:
    """The first so many, by the threads themselves. The last axis is of whole 16 bytes."""
    *outer, width = source.shape
    each = _VECTOR_BYTES // source.dtype.itemsize
    sizes = [*outer, width // each]

    def copy(_: Any, source: Any, target: Any, rows: Any) -> None:
        def number(n: int) -> Any:
            return mgpu.c(n, ir.IntegerType.get_signless(32))

        kind = ir.VectorType.get((each,), source.type.element_type)
        thread = arith.remui(mgpu.thread_idx(), number(THREADS))
        end = arith.muli(rows.registers.item(), number(math.prod(sizes[1:])))
        mgpu.warpgroup_barrier()
        for first in range(0, math.prod(sizes), THREADS):
            flat, places = arith.addi(thread, number(first)), list[Any]()
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.slt, flat, end)):
                for size in reversed(sizes):
                    places.insert(0, arith.remui(flat, number(size)))
                    flat = arith.divui(flat, number(size))
                places[-1] = arith.muli(places[-1], number(each))
                at = [arith.index_cast(ir.IndexType.get(), place) for place in places]
                values = vector.load(kind, source, at, alignment=_VECTOR_BYTES)
                vector.store(values, target, at, alignment=_VECTOR_BYTES)
        mgpu.warpgroup_barrier()

    types = plgpu.RefType(write=False), plgpu.RefType(), plgpu.Layout.WG_SPLAT(())
    plgpu.inline_mgpu(arg_types=types)(copy)(source, target, jnp.minimum(rows, sizes[0]))
