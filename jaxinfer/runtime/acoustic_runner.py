"""Holds a conformer's weights, and runs it on a stretch each of several sounds."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled

from jaxinfer.layers.step import Pass
from jaxinfer.machine import release_freed_memory
from jaxinfer.models.conformer import Stretch, up_to_the_last
from jaxinfer.models.parakeet import Parakeet
from jaxinfer.runtime.acoustic_plan import AcousticPlan
from jaxinfer.runtime.compiler import kept, side_by_side
from jaxinfer.runtime.standalone import StandalonePrograms
from jaxinfer.runtime.transducers import Asked, Emitted, begin, collapse, transduce


class Carried(NamedTuple):
    """From one stretch of a sound to the next. It stays on the device."""

    past: Any  # of a streaming encoder
    decoding: Any


class Row(NamedTuple):
    """What a step is to do for one sound."""

    mel: Any  # the frames of the stretch's `mel_span`
    stretch: Stretch
    language: Any
    asked: Asked  # by the frames' places in the stretch


class AcousticPrograms(StandalonePrograms[Parakeet]):
    """Each takes the weights first."""

    def __init__(self, plan: AcousticPlan) -> None:
        super().__init__(plan.standalone)
        self._sizes, self._key = plan, (plan.chunk, plan.kept, plan.lengths, plan.max_symbols)

    def prepare(self) -> None:
        sizes = self._sizes
        buckets = [(rows, length) for length in sizes.lengths for rows in sizes.rows_of(length)]
        side_by_side([partial(self.step, *bucket) for bucket in buckets])

    @kept
    def start(self) -> Compiled:
        """() -> (each layer's keys for distances, what is carried into a sound)"""
        sizes, most = self._sizes, self._sizes.lengths[-1]

        def run(model: Parakeet) -> Any:
            one, c = Pass(self.plan.ops, jnp.int32(1)), model.config
            distances = model.encoder.distances(sizes.kept + most - 1, most - 1, one)
            past = model.encoder.no_past(sizes.kept) if c.streams else None
            decoding = begin(model.decoder, c.blank, one) if model.decoder else jnp.int32(c.blank)
            return distances, Carried(past, decoding)

        return self.of("distances", self._key, run)

    @kept
    def step(self, rows: int, length: int) -> Compiled:
        """(distances, each row's carried, the rows `stacked`) -> (emitted, each row's carried)"""
        sizes, c = self._sizes, self._sizes.config

        def run(model: Parakeet, distances: Any, each: list[Carried], row: Row) -> Any:
            by_row = Pass(self.plan.ops, jnp.count_nonzero(row.stretch.length).astype(jnp.int32))
            by_frame = up_to_the_last(by_row, row.stretch.length, length)
            pasts = [own.past or model.encoder.no_past(0) for own in each]
            chunk, decoding = (
                sizes.chunk if c.streams else None,
                _stack([own.decoding for own in each]),
            )
            x, past = model.encoder(row.mel, row.stretch, chunk, _stack(pasts), distances, by_frame)
            x = model.project(x, row.language, by_frame).reshape(rows, length, -1)
            if model.decoder is None:
                out, decoding = jax.vmap(partial(collapse, c.blank))(x, decoding, row.asked)
            else:
                rules = c.blank, sizes.max_symbols
                out, decoding = transduce(model.decoder, *rules, x, decoding, row.asked, by_row)
            carried = Carried(past if c.streams else None, decoding)
            return out, [jax.tree.map(itemgetter(index), carried) for index in range(rows)]

        distances, carried = self.start().out_info
        shapes = distances, [carried] * rows, self.stacked([], rows, length)
        return self.of(f"{rows} x {length} frames", self._key, run, *shapes)

    def stacked(self, given: Sequence[Row], rows: int, length: int) -> Row:
        """As arrays by row, padded to a bucket."""
        c, numbers = self._sizes.config, np.zeros((6, rows), np.int32)
        mel = np.zeros((rows, len(c.mel_span(0, length)), c.num_mel_bins), np.float32)
        penalties = np.zeros(rows, np.float32)
        for index, row in enumerate(given):
            mel[index, : len(row.mel)], penalties[index] = row.mel, row.asked.blank_penalty
            numbers[:, index] = *row.stretch, row.language, row.asked.start, row.asked.stop
        return Row(mel, Stretch(*numbers[:3]), numbers[3], Asked(numbers[4], numbers[5], penalties))


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


class AcousticRunner:
    def __init__(self, plan: AcousticPlan, *, compile_all: bool) -> None:
        self.plan, self._programs = plan, AcousticPrograms(plan)
        if compile_all:
            self._programs.prepare()
        self._weights: list[Array] = plan.standalone.load()
        release_freed_memory()
        self._distances, self._fresh = self._programs.start()(self._weights)

    def step(
        self, given: Sequence[Row], carried: Sequence[Carried | None]
    ) -> list[tuple[Emitted, Carried]]:
        """The rows must fit a bucket. Nothing is carried into a sound's first stretch."""
        length = self.plan.length_for(max(row.stretch.length for row in given))
        rows = next(size for size in self.plan.rows_of(length) if size >= len(given))
        each = [own or self._fresh for own in carried] + [self._fresh] * (rows - len(given))
        stacked, program = (
            self._programs.stacked(given, rows, length),
            self._programs.step(rows, length),
        )
        out, each = program(self._weights, self._distances, each, stacked)
        totals, *columns = jax.device_get(out)
        return [
            (Emitted(total, *(column[index, :total].tolist() for column in columns)), each[index])
            for index, total in enumerate(totals[: len(given)].tolist())
        ]
