"""Holds a conformer's weights, and runs it on one stretch of one sound at a time."""

import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled
from numpy.typing import NDArray

from jaxinfer.console import progress
from jaxinfer.decoding.transducers import Emitted, Rules, begin, collapse, transduce
from jaxinfer.errors import EngineError, EngineStopped
from jaxinfer.layers.step import Pass
from jaxinfer.machine import release_freed_memory
from jaxinfer.models.conformer import Stretch
from jaxinfer.models.parakeet import Parakeet
from jaxinfer.runtime.acoustic_plan import AcousticPlan
from jaxinfer.runtime.compiler import kept
from jaxinfer.runtime.standalone import StandalonePrograms


class Carried(NamedTuple):
    """From one stretch of a sound to the next. It stays on the device."""

    pasts: Any  # of a streaming encoder
    decoding: Any


class AcousticPrograms(StandalonePrograms[Parakeet]):
    """Each takes the weights first."""

    def __init__(self, plan: AcousticPlan) -> None:
        super().__init__(plan.standalone)
        self._sizes, self._key = plan, (plan.chunk, plan.kept, plan.buckets, plan.max_symbols)

    def prepare(self) -> None:
        self.decode()
        with progress("Compiling", len(self._sizes.buckets)) as advance:
            for frames in self._sizes.buckets:
                self.encode(frames)
                advance(1)

    def _pass(self, count: Any) -> Pass:
        return Pass(self.plan.ops, jnp.asarray(count, jnp.int32))

    @kept
    def start(self) -> Compiled:
        """() -> (each layer's keys for distances, what is carried into a sound)"""
        sizes, most = self._sizes, self._sizes.buckets[-1]

        def run(model: Parakeet) -> Any:
            one, c = self._pass(1), model.config
            distances = model.encoder.distances(sizes.kept + most - 1, most - 1, one)
            pasts = model.encoder.no_past(sizes.kept) if c.streams else None
            decoding = begin(model.decoder, c.blank, one) if model.decoder else jnp.int32(c.blank)
            return distances, Carried(pasts, decoding)

        return self.of("distances", self._key, run)

    @kept
    def encode(self, frames: int) -> Compiled:
        """(distances, pasts, mel, stretch, language) -> (frames of the largest bucket, pasts)"""
        sizes, c = self._sizes, self._sizes.config

        def run(model: Parakeet, distances: Any, pasts: Any, mel: Array, *numbers: Array) -> Any:
            stretch, chunk = Stretch(*numbers[0]), sizes.chunk if c.streams else None
            step, given = self._pass(stretch.length), pasts or model.encoder.no_past(0)
            x, latest = model.encoder(mel, stretch, chunk, given, distances, step)
            x = model.project(x, numbers[1], step)
            return jnp.pad(x, [(0, sizes.buckets[-1] - frames), (0, 0)]), pasts and latest

        distances, carried = self.start().out_info
        mel = np.empty((len(c.mel_span(0, frames)), c.num_mel_bins), np.float32)
        shapes = distances, carried.pasts, mel, np.empty(3, np.int32), np.int32(0)
        return self.of(f"the encoder for {frames} frames", self._key, run, *shapes)

    @kept
    def decode(self) -> Compiled:
        """(frames, decoding, the span of them to decode, blank penalty) -> (emitted, decoding)"""
        sizes, c = self._sizes, self._sizes.config

        def run(model: Parakeet, frames: Array, carried: Any, span: Array, penalty: Array) -> Any:
            rules = Rules(c.blank, penalty, sizes.max_symbols)
            if model.decoder is None:
                return collapse(frames, carried, span, rules)
            return transduce(model.decoder, frames, carried, span, rules, self._pass(1))

        width = c.predictor.hidden_size if c.predictor else c.vocab_size
        frames, carried = (
            jax.ShapeDtypeStruct((sizes.buckets[-1], width), "f"),
            self.start().out_info,
        )
        shapes = frames, carried[1].decoding, np.empty(2, np.int32), np.float32(0)
        return self.of("decoding", self._key, run, *shapes)


class AcousticRunner:
    """Any thread may use it, and they take turns."""

    def __init__(self, plan: AcousticPlan, *, compile_all: bool) -> None:
        self.plan, self._programs, self._turn = plan, AcousticPrograms(plan), threading.Lock()
        if compile_all:
            self._programs.prepare()
        self._weights = plan.standalone.load()
        release_freed_memory()
        self._distances, self.fresh = self._programs.start()(self._weights)

    def encode(
        self, mel: NDArray[Any], stretch: Stretch, language: int, pasts: Any
    ) -> tuple[Array, Any]:
        """`mel` has the frames of the stretch's `mel_span`."""
        frames = next(size for size in self.plan.buckets if size >= stretch.length)
        padding = len(self.plan.config.mel_span(0, frames)) - len(mel)
        given = np.pad(mel, [(0, padding), (0, 0)]), np.array(stretch, np.int32), np.int32(language)
        with self._turn:
            program, weights = self._programs.encode(frames), self._held()
            return jax.block_until_ready(program(weights, self._distances, pasts, *given))

    def decode(
        self, frames: Array, span: range, blank_penalty: float, decoding: Any
    ) -> tuple[Emitted, Any]:
        given = np.array([span.start, span.stop], np.int32), np.float32(blank_penalty)
        with self._turn:
            out, decoding = self._programs.decode()(self._held(), frames, decoding, *given)
            count, *columns = jax.device_get(out)
        emitted = Emitted(int(count), *(column[:count].tolist() for column in columns))
        if not np.isfinite(emitted.logprobs).all():
            raise EngineError("the model gave logits that are not finite")
        return emitted, decoding

    @property
    def stopped(self) -> str | None:
        return None if self._weights else "the model has been closed"

    def close(self) -> None:
        with self._turn:
            self._weights = self._distances = []

    def _held(self) -> list[Array]:
        if self.stopped:
            raise EngineStopped(self.stopped)
        return self._weights
