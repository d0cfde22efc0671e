"""Runs the voice activity detector."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config.schema import Engine
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.models.silero import CONTEXT, STATE, WINDOW, Silero
from jaxinfer.ops import Backend, Needs, select_backend
from jaxinfer.ops.reference import Reference
from jaxinfer.platform.device import Device
from jaxinfer.runtime.encoders.runner import EncoderPlan, EncoderRunner
from jaxinfer.runtime.network_plan import NetworkPlan
from jaxinfer.runtime.planner import plan_on_one_device

_WINDOWS = 1, 32  # in one pass. Live audio brings one at a time


class VoiceActivityDetector(EncoderRunner[NetworkPlan, EncoderPlan[Silero]]):
    name = "the voice detector"

    def __init__(self, bundle: Bundle, device: Device, kernels: str = "auto") -> None:
        """It is too small to gain from a second thread, or from a GPU's kernels."""
        ops: Backend = Reference()
        if device.platform == "cpu" and kernels != "reference":
            ops = select_backend(Engine(threads=1, precision="exact"), device, Needs())
        plan = plan_on_one_device(bundle, network := Silero(), device, ops)
        super().__init__(plan, EncoderPlan(network=network, lengths=_WINDOWS))
        self.fresh = np.zeros(STATE, np.float32)
        self._weights = plan.load_weights()
        self.prepare()

    def trace(self, network: Silero, length: int, *inputs: Any) -> Any:
        windows, state, count = inputs
        count = count if length > 1 else jnp.int32(1)  # XLA then needs no loop
        return network(windows, state, LayerContext(self.plan.ops, count))

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        return np.empty((length, CONTEXT + WINDOW), np.float32), self.fresh, np.int32(0)

    def probabilities(self, windows: Sequence[NDArray[Any]], state: Any) -> tuple[list[float], Any]:
        """Of speech in each window of CONTEXT + WINDOW samples, and the state after them."""
        found = []
        for first in range(0, len(windows), self.encoder.longest):
            count = min(len(windows) - first, self.encoder.longest)
            padded = np.zeros((self.encoder.length_for(count), CONTEXT + WINDOW), np.float32)
            padded[:count] = windows[first : first + count]
            each, state = self.program(1, len(padded))(
                self._weights, padded, state, np.int32(count)
            )
            found += np.asarray(each)[:count].tolist()
        return found, state
