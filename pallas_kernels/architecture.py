"""All in which generations of GPU differ: how a tile arrives, is multiplied, and leaves."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxinfer.pallas_kernels import fields, inline
from jaxinfer.pallas_kernels.layouts import load, slices, zeros

_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}  # or else 99
_BARRIER_BYTES = 1024
_ROWS_AT_ONCE = 32  # of a right operand, that a warp loads


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int] = 9, 0
    avoids_wgmma: bool = False  # so that a Hopper can check what other GPUs run
    swizzle: int = 128  # bytes of an operand's row, which `mma` multiplies at once

    def for_heads(self, dim: int) -> "Architecture":
        """The sums of wide heads leave `mma` only the registers for narrow pieces."""
        return replace(self, swizzle=64) if dim == 256 and not self.has_wgmma else self

    @property
    def has_wgmma(self) -> bool:
        """Otherwise each warp multiplies by itself, with `mma`."""
        return self.capability == (9, 0) and not self.avoids_wgmma

    @property
    def has_tma(self) -> bool:
        """Otherwise tiles arrive by `cp.async`, and the threads write them out."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    @property
    def has_fp4(self) -> bool:
        return self.capability >= (10, 0)

    @property
    def moves_registers(self) -> bool:
        """From one warpgroup to another."""
        return self.capability >= (9, 0)

    @property
    def copier_registers(self) -> int:
        """That each thread of a warpgroup keeps if it only copies. wgmma's sums need the most."""
        return 40 if self.has_wgmma else 72

    @property
    def shared_bytes(self) -> int:
        """That a block may have, beside its barriers."""
        return _SHARED_KIB.get(self.capability, 99) * 2**10 - _BARRIER_BYTES

    def barriers(self, count: int = 1, copies: int = 1) -> Any:
        """For `fetch`, with so many copies to each."""
        return plgpu.Barrier(num_arrivals=copies, num_barriers=count) if self.has_tma else None

    def fetch(self, source: Any, stage: Any, barrier: Any, slot: Any) -> None:
        """Begins a copy into shared memory. The source must be within its array."""
        arrival: Any = barrier.at[slot] if self.has_tma else None
        plgpu.copy_gmem_to_smem(
            source, stage, arrival, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        )

    def await_fetch(self, barrier: Any, slot: Any, later: int, has_later: Array) -> None:
        """`cp.async` ends in order, so it must know whether so many later copies have begun."""
        if self.has_tma:
            return plgpu.barrier_wait(barrier.at[slot])
        lax.cond(has_later, *(partial(self.await_all_but, n) for n in (later, 0)))

    def await_all_but(self, latest: int) -> None:
        """Of this warpgroup's copies by `cp.async`."""
        plgpu.wait_gmem_to_smem(latest)

    def commit(self) -> None:
        """Orders the threads' use of shared memory before that of TMA and wgmma."""
        if self.has_tma:
            plgpu.commit_smem()

    def send(self, stage: Any, target: Any, rows: Any = None) -> None:
        """After `commit`. If the target passes the end of its array, so many rows are within it."""
        if self.has_tma:
            return plgpu.copy_smem_to_gmem(stage, target)
        inline.copy_rows(stage, target, stage.shape[0] if rows is None else rows)

    def await_sent(self, later: int = 0) -> None:
        """With later ones under way, only until their stages may be written again."""
        if self.has_tma:
            plgpu.wait_smem_to_gmem(later, wait_read_only=bool(later))

    def widen(self, codes: Array) -> Array:
        """From E4M3 to float16."""
        if self.has_fp8:
            return codes.astype(jnp.float16)
        return fields.e4m3_bits(codes.view(jnp.uint8)).view(jnp.float16) * 2**8

    def product(self, left: Any, right: Any, *, transposed: bool = False) -> Array:
        """`left` has 64 rows, in registers or in an `operand`. `right` is in one."""
        shape = left.shape[0], right.shape[not transposed]
        if not self.has_wgmma:
            return self.add_product(zeros(shape), left, right, transposed=transposed)

        def multiply(sums: Any) -> Array:
            plgpu.wgmma(sums, left, _turned(right, transposed))
            return sums[...]

        return pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))

    def add_product(self, sums: Array, left: Any, right: Any, *, transposed: bool = False) -> Array:
        if self.has_wgmma:
            multiply = pl.run_state(lambda own: plgpu.wgmma(own, left, _turned(right, transposed)))
            return multiply(plgpu.ACC.init(sums))
        piece = _ROWS_AT_ONCE, self.swizzle // left.dtype.itemsize
        deep, wide = reversed(piece) if transposed else piece
        size, widths = min(left.shape[1], deep), slices(sums.shape[1], wide)

        def add(n: Any, pieces: list[Array]) -> list[Array]:
            own, depth = _left_operand(left, n * size, size), pl.ds(n * size, size)
            parts = (right.at[(its, depth) if transposed else (depth, its)] for its in widths)
            layout = plgpu.Layout.MMA_RHS(left.dtype)
            return [
                plgpu.mma(some, own, load(_turned(part, transposed), layout))
                for some, part in zip(pieces, parts, strict=True)
            ]

        pieces, count = [sums[:, its] for its in widths], left.shape[1] // size
        if isinstance(left, Array):
            pieces = reduce(lambda pieces, n: add(n, pieces), range(count), pieces)
        else:  # a loop keeps ptxas from loading all of it at once
            pieces = lax.fori_loop(0, count, add, pieces)
        self.commit()  # a copy may now replace what it has read
        return jnp.concatenate(pieces, axis=1)


def _turned(matrix: Any, transposed: bool) -> Any:
    return matrix.transpose((1, 0)) if transposed else matrix


def _left_operand(left: Any, first: Any, size: int) -> Array:
    if isinstance(left, Array):
        return inline.as_left_operand(left[:, first : first + size])
    return load(left.at[:, pl.ds(first, size)], plgpu.Layout.MMA_LHS(left.dtype))
