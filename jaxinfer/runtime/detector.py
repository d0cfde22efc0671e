"""Runs the detector of speech. It is too small to gain from any kernel."""

from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.checkpoint import Bundle
from jaxinfer.device import Device
from jaxinfer.layers.step import Pass
from jaxinfer.models.silero import CONTEXT, STATE, WINDOW, Silero
from jaxinfer.ops.reference import Reference
from jaxinfer.runtime.standalone import Standalone, StandalonePrograms

_WINDOWS = 32  # in one pass


class Detector:
    def __init__(self, bundle: Bundle, device: Device) -> None:
        plan = Standalone(bundle, Silero(), device, Reference())

        def run(model: Silero, windows: Array, state: Array, count: Array) -> Any:
            return model(windows, state, Pass(plan.ops, count))

        self.fresh = np.zeros(STATE, np.float32)
        shapes = np.empty((_WINDOWS, CONTEXT + WINDOW), np.float32), self.fresh, np.int32(0)
        self._program = StandalonePrograms(plan).of("the voice detector", (), run, *shapes)
        self._weights = plan.load()

    def probabilities(self, windows: NDArray[Any], state: Any) -> tuple[list[float], Any]:
        """Of speech in each of [windows, CONTEXT + WINDOW], and the state after them."""
        found = []
        for some in np.split(windows, range(_WINDOWS, len(windows), _WINDOWS)):
            padded = np.pad(some, [(0, _WINDOWS - len(some)), (0, 0)])
            each, state = self._program(self._weights, padded, state, np.int32(len(some)))
            found += np.asarray(each)[: len(some)].tolist()
        return found, state
