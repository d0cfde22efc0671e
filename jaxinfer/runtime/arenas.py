"""The cache's blocks: in arenas on the device, and one by one on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.work import Copy


class Arenas:
    def __init__(self, programs: Programs, blocks: int) -> None:
        self._programs, self._blocks = programs, blocks
        self.arrays = programs.reserve()()
        self._host: dict[int, list[Any]] = {}
        self._leaving: list[int] = []  # places whose pages may still be on their way

    def copy(self, copies: Sequence[Copy]) -> None:
        """In order, and without waiting for the step that is running."""
        self._land()
        for source, target in copies:
            if target >= self._blocks:
                self._save(source, target)
            elif source >= self._blocks:
                pages = self._host.pop(source)
                self.arrays = self._programs.write_block()(self.arrays, np.int32(target), pages)
            else:
                pair = np.array([source, target], np.int32)
                self.arrays = self._programs.copy_block()(self.arrays, pair)

    def _save(self, block: int, place: int) -> None:
        if len(self._leaving) * 64 > self._blocks:  # each is a temporary on the device until then
            self._land()
        self._host[place] = self._programs.read_block()(self.arrays, np.int32(block))
        self._leaving.append(place)
        for page in self._host[place]:
            page.copy_to_host_async()

    def _land(self) -> None:
        while self._leaving:
            if (place := self._leaving.pop()) in self._host:
                self._host[place] = list(map(np.asarray, self._host[place]))
