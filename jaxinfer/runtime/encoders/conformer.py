"""Holds a conformer's weights, and runs it on a stretch each of several sounds."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.models.conformer import FrameSpan, up_to_the_last
from jaxinfer.models.parakeet import Parakeet
from jaxinfer.runtime.encoders.conformer_plan import ConformerPlan
from jaxinfer.runtime.encoders.runner import EncoderRunner
from jaxinfer.runtime.encoders.transducers import Asked, Emitted, begin, collapse, transduce
from jaxinfer.runtime.network_plan import NetworkPlan


class Carried(NamedTuple):
    """From one stretch of a sound to the next. It stays on the device."""

    past: Any  # of a streaming encoder
    decoding: Any


class Row(NamedTuple):
    """What a step is to do for one sound."""

    mel: Any  # the frames of the stretch's `mel_span`
    stretch: FrameSpan
    language: Any
    asked: Asked  # by the frames' places in the stretch


class _Start(EncoderRunner[NetworkPlan, ConformerPlan]):
    """Gives each layer's keys for distances, and what is carried into a sound."""

    name = "distances"

    @property
    def key(self) -> object:
        return self.encoder.kept

    def trace(self, network: Parakeet, length: int, *inputs: Any) -> Any:
        one, c, kept = LayerContext(self.plan.ops, jnp.int32(1)), network.config, self.encoder.kept
        distances = network.encoder.distances(kept + length - 1, length - 1, one)
        past = network.encoder.no_past(kept) if c.streams else None
        decoding = begin(network.decoder, c.blank, one) if network.decoder else jnp.int32(c.blank)
        return distances, Carried(past, decoding)

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        return ()


class ConformerRunner(EncoderRunner[NetworkPlan, ConformerPlan]):
    """Its inputs are the distances, what each row carries, and the rows."""

    name = "the conformer"

    def __init__(self, encoder: ConformerPlan) -> None:
        super().__init__(encoder.placement, encoder)
        self._start = partial(_Start(self.plan, encoder).program, 1, encoder.longest)

    @property
    def key(self) -> object:
        sizes = self.encoder
        return sizes.chunk, sizes.kept, sizes.lengths, sizes.max_symbols

    def load(self) -> Self:
        self._weights = self.plan.load_weights()
        self._distances, self._fresh = self._start()(self._weights)
        return self

    def step(
        self, given: Sequence[Row], carried: Sequence[Carried | None]
    ) -> list[tuple[Emitted, Carried]]:
        """The rows must fit a bucket. Nothing is carried into a sound's first stretch."""
        length = self.encoder.length_for(max(row.stretch.length for row in given))
        rows = next(size for size in self.encoder.rows_of(length) if size >= len(given))
        each = [own or self._fresh for own in carried] + [self._fresh] * (rows - len(given))
        stacked = self._stacked(given, rows, length)
        out, each = self.program(rows, length)(self._weights, self._distances, each, stacked)
        totals, *columns = jax.device_get(out)
        return [
            (Emitted(total, *(column[index, :total].tolist() for column in columns)), each[index])
            for index, total in enumerate(totals[: len(given)].tolist())
        ]

    def trace(self, network: Parakeet, length: int, *inputs: Any) -> Any:
        (distances, each, row), sizes, c = inputs, self.encoder, network.config
        rows = len(each)
        by_row = LayerContext(
            self.plan.ops, jnp.count_nonzero(row.stretch.length).astype(jnp.int32)
        )
        by_frame = up_to_the_last(by_row, row.stretch.length, length)
        pasts = [own.past or network.encoder.no_past(0) for own in each]
        chunk = sizes.chunk if c.streams else None
        decoding = _stack([own.decoding for own in each])
        x, past = network.encoder(row.mel, row.stretch, chunk, _stack(pasts), distances, by_frame)
        x = network.project(x, row.language, by_frame).reshape(rows, length, -1)
        if network.decoder is None:
            out, decoding = jax.vmap(partial(collapse, c.blank))(x, decoding, row.asked)
        else:
            rules = c.blank, sizes.max_symbols
            out, decoding = transduce(network.decoder, *rules, x, decoding, row.asked, by_row)
        carried = Carried(past if c.streams else None, decoding)
        return out, [jax.tree.map(itemgetter(index), carried) for index in range(rows)]

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        distances, carried = self._start().out_info
        return distances, [carried] * rows, self._stacked([], rows, length)

    def _stacked(self, given: Sequence[Row], rows: int, length: int) -> Row:
        """As arrays by row, padded to a bucket."""
        c, numbers = self.encoder.config, np.zeros((6, rows), np.int32)
        mel = np.zeros((rows, len(c.mel_span(0, length)), c.num_mel_bins), np.float32)
        penalties = np.zeros(rows, np.float32)
        for index, row in enumerate(given):
            mel[index, : len(row.mel)], penalties[index] = row.mel, row.asked.blank_penalty
            numbers[:, index] = *row.stretch, row.language, row.asked.start, row.asked.stop
        return Row(
            mel, FrameSpan(*numbers[:3]), numbers[3], Asked(numbers[4], numbers[5], penalties)
        )


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)
