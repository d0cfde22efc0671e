"""Runs the voice activity detector. It is too small to gain from any kernel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint import Bundle
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.models.silero import CONTEXT, STATE, WINDOW, Silero
from jaxinfer.ops.reference import Reference
from jaxinfer.platform.device import Device
from jaxinfer.runtime.encoders.runner import EncoderPlan, EncoderRunner
from jaxinfer.runtime.network_plan import NetworkPlan

_WINDOWS = 32  # in one pass


class VoiceActivityDetector(EncoderRunner[NetworkPlan, EncoderPlan[Silero]]):
    name = "the voice detector"

    def __init__(self, bundle: Bundle, device: Device) -> None:
        plan = NetworkPlan.on_one_device(bundle, network := Silero(), device, Reference())
        super().__init__(plan, EncoderPlan(network=network, lengths=(_WINDOWS,)))
        self.fresh = np.zeros(STATE, np.float32)
        self._program, self._weights = self.program(1, _WINDOWS), plan.load_weights()

    def trace(self, network: Silero, length: int, *inputs: Any) -> Any:
        windows, state, count = inputs
        return network(windows, state, LayerContext(self.plan.ops, count))

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        return np.empty((length, CONTEXT + WINDOW), np.float32), self.fresh, np.int32(0)

    def probabilities(self, windows: NDArray[Any], state: Any) -> tuple[list[float], Any]:
        """Of speech in each of [windows, CONTEXT + WINDOW], and the state after them."""
        found = []
        for some in np.split(windows, range(_WINDOWS, len(windows), _WINDOWS)):
            padded = np.pad(some, [(0, _WINDOWS - len(some)), (0, 0)])
            each, state = self._program(self._weights, padded, state, np.int32(len(some)))
            found += np.asarray(each)[: len(some)].tolist()
        return found, state
