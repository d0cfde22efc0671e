"""All of a model's weights in one array.

Each array that a program takes costs microseconds a step, and a model has hundreds. One array also
lies on huge pages throughout, however small its tensors are.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.cpu_kernels import panels
from jaxinfer.cpu_kernels.ffi import Region
from jaxinfer.ops.store import Changes, Packed, Shapes, Stages, Store
from jaxinfer.platform.huge_pages import allocate
from jaxinfer.platform.machine import usable_cores
from jaxinfer.quant import Tensor

_ALIGNMENT = 64


class Slab(Store):
    def __init__(self, shapes: Shapes, stages: Stages, lanes: int) -> None:
        self._shapes, self._lanes = shapes, lanes
        self._regions: dict[str, dict[str, Region]] = {name: {} for name in shapes}
        ends: dict[int | None, int] = {None: 0}
        for name in sorted(shapes, key=lambda name: name in stages):
            (format, shape), stage = shapes[name], stages.get(name)
            vector = {"values": ShapeDtypeStruct(shape, np.float32)}
            for part, like in (vector if len(shape) == 1 else panels.layout(format, shape)).items():
                region = Region(None, ends.setdefault(stage, ends[None]), like)
                self._regions[name][part] = region
                ends[stage] += region.bytes + -region.bytes % _ALIGNMENT
        self.arrays = [ShapeDtypeStruct((max(ends.values()),), np.uint8)]
        self.layout_key = shapes, stages, lanes

    def bytes_of(self, name: str) -> int:
        return sum(region.bytes for region in self._regions[name].values())

    def pack(self, tensors: Iterable[tuple[str, Tensor]]) -> Packed:
        slab = allocate(self.arrays[0].size)
        for name, tensor in tensors:
            self._write(slab, name, tensor)
        yield 0, slab

    def bring(self, array: Any, device: Any) -> Any:
        return np.asarray(array)

    def rewritten(self, arrays: Sequence[Array], changes: Changes, device: Any) -> list[Array]:
        old, new = np.asarray(arrays[0]), allocate(self.arrays[0].size)
        regions = (region for name in changes for region in self._regions[name].values())
        edges = sorted(edge for its in regions for edge in (its.offset, its.offset + its.bytes))
        for start, end in zip([0, *edges[1::2]], [*edges[::2], len(old)], strict=True):
            new[start:end] = old[start:end]
        with ThreadPoolExecutor(usable_cores()) as threads:
            largest_first = sorted(changes, key=self.bytes_of, reverse=True)
            list(threads.map(lambda name: self._write(new, name, changes[name]()), largest_first))
        return [self._placed(0, new, device)]

    def offloaded(self, arrays: Sequence[Array]) -> list[Array]:
        return list(arrays)

    def _write(self, slab: Any, name: str, given: Tensor) -> None:
        format, shape = self._shapes[name]
        held = given if given.format == format else Tensor.of_floats(given.decode())
        tensor = replace(held, shape=shape).flattened(panels.ROW_PADDING)
        for part, region in self._parts(name, slab).items():
            if part == "panels":
                panels.pack(tensor, self._lanes, region.view())
            else:
                region.view()[...] = tensor.decode() if part == "values" else tensor.parts[part]

    def open(self, arrays: Sequence[Array]) -> dict[str, Any]:
        parts = {name: self._parts(name, arrays[0]) for name in self._shapes}
        return {
            name: parts[name]["values"] if len(shape) == 1 else Tensor(format, shape, parts[name])
            for name, (format, shape) in self._shapes.items()
        }

    def _parts(self, name: str, slab: Any) -> dict[str, Region]:
        return {part: replace(region, slab=slab) for part, region in self._regions[name].items()}
