"""The cache's blocks: in KV arrays on the device, and one by one on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.runtime.chunks import Copy
from jaxinfer.runtime.programs import Programs

Pages = dict[int, list[Any]]  # of one block: by rank, its `Programs.block_pages`

_LEAVING_BYTES = 256 * 2**20  # that may wait on the device, in half of the default headroom


class KVCache:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._plan = programs, programs.plan
        self._block_bytes = self._plan.kv.layout.block_bytes
        if self._plan.device.platform != "cpu":
            programs.read_block()  # while there is room: XLA may tune it on a copy of the KV cache
            programs.write_block()
        self.arrays = programs.reserve()()
        self._host: dict[tuple[int, int], Pages] = {}  # by adp group and place
        self._leaving: list[Pages] = []  # which may still be on their way

    def free(self) -> None:
        self.arrays, self._host, self._leaving = [], {}, []

    def copy(self, copies: Sequence[Copy]) -> None:
        """In order, and without waiting for the step that is running."""
        self._land()
        for source, target, adp_group in copies:
            if target >= self._plan.kv.blocks:
                self._host[adp_group, target] = self._save(
                    self._in_adp_group(adp_group, source), adp_group
                )
            elif source >= self._plan.kv.blocks:
                self._restore(
                    self._in_adp_group(adp_group, target), self._host.pop((adp_group, source))
                )
            else:
                pair = self._in_adp_group(adp_group, source), self._in_adp_group(adp_group, target)
                self.arrays = self._programs.copy_block()(self.arrays, *pair)

    def read(self, block: int, adp_group: int) -> list[Any]:
        pages = self._read(self._in_adp_group(adp_group, block), adp_group)
        return [page for its in pages.values() for page in its]

    def write(self, block: int, adp_group: int, data: memoryview) -> None:
        pages, start = {rank: list[Any]() for rank in self._ranks_of(adp_group)}, 0
        for its in pages.values():
            for like in self._programs.block_pages:
                its.append(np.frombuffer(data, like.dtype, like.size, start).reshape(like.shape))
                start += its[-1].nbytes
        self._restore(self._in_adp_group(adp_group, block), pages)

    def _ranks_of(self, adp_group: int) -> list[int]:
        """Those that are here."""
        tp, adp = self._plan.ranks.tp, self._plan.ranks.adp
        return [rank for rank in self._plan.mesh.here if rank % tp * adp // tp == adp_group]

    def _in_adp_group(self, adp_group: int, block: int) -> Any:
        """A block for each adp group. The others use their spare one."""
        blocks = np.full(self._plan.ranks.adp, self._plan.kv.blocks, np.int32)
        blocks[adp_group] = block
        return blocks

    def _save(self, blocks: Any, adp_group: int) -> Pages:
        if (len(self._leaving) + 1) * self._block_bytes > _LEAVING_BYTES:
            self._land()
        self._leaving.append(pages := self._read(blocks, adp_group))
        return pages

    def _read(self, blocks: Any, adp_group: int) -> Pages:
        mesh = self._plan.mesh
        read = map(mesh.split, self._programs.read_block()(self.arrays, blocks))
        by_rank = dict(zip(mesh.here, zip(*read, strict=True), strict=True))
        pages = {rank: list(by_rank[rank]) for rank in self._ranks_of(adp_group)}
        for page in (page for its in pages.values() for page in its):
            page.copy_to_host_async()
        return pages

    def _restore(self, blocks: Any, pages: Pages) -> None:
        mesh, joined = self._plan.mesh, []
        for index, like in enumerate(self._programs.block_pages):
            parts = (
                pages[n][index] if n in pages else np.zeros(like.shape, like.dtype)
                for n in mesh.here
            )
            joined.append(mesh.join(list(parts)))
        self.arrays = self._programs.write_block()(self.arrays, blocks, joined)

    def _land(self) -> None:
        while self._leaving:
            for its in self._leaving.pop().values():
                its[:] = map(np.asarray, its)
