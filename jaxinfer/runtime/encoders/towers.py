"""A vision or audio tower: the sizes of frame that fit its budget, and encoding one."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxinfer.checkpoint.bundle import ModelInfo
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.models.registry import TOWERS, with_towers
from jaxinfer.models.tower import Modality, Tower
from jaxinfer.runtime.encoders.runner import EncoderPlan, EncoderRunner
from jaxinfer.runtime.network_plan import NetworkPlan

_FEWEST_TOKENS = 64  # of a bucket


def build_tower(info: ModelInfo, modality: Modality) -> Tower:
    if reason := info.left_out.get(modality):
        raise ModelError(f"model.{modality} is set, but that tower was left out: {reason}")
    if (config := getattr(info, modality)) is None:
        raise ModelError(
            f"model.{modality} is set, but {info.name} has no {modality} tower that jaxinfer runs. "
            f"Those are in {', '.join(with_towers(modality))}"
        )
    if (kind := TOWERS.get(config.get("kind"))) is None:
        raise ModelError(
            f"the {modality} tower of {info.name} is of an unknown kind: upgrade jaxinfer"
        )
    return kind.model_type(msgspec.convert(config, kind.config_type))


@dataclass(frozen=True, kw_only=True)
class TowerPlan(EncoderPlan[Tower]):
    kept_bytes: int  # for the outputs of recent frames

    @staticmethod
    def within(
        budget: int,
        modality: Modality,
        tower: Tower,
        step_tokens: int,
        context: int,
        *,
        is_cpu: bool,
        is_exact: bool,
    ) -> "TowerPlan":
        """A quarter of the budget keeps outputs, and the rest is for encoding one frame."""
        layout, attention = None, 0
        if kv := tower.kv:
            layout = EncoderContext.layout(kv, is_cpu=is_cpu, is_exact=is_exact)
            attention = kv.kv_heads * (6 * layout.page.shape[-1] + 2 * 256)
        output = 4 * tower.outputs * tower.config.out_hidden_size
        each, fixed = tower.token_bytes(attention) + 2 * output, step_tokens * output
        fitting = (budget * 3 // 4 - fixed) // each // _FEWEST_TOKENS * _FEWEST_TOKENS
        wanted = _rounded(min(context, tower.most_tokens) if tower.shrinks else tower.most_tokens)
        if fitting < (needed := _FEWEST_TOKENS if tower.shrinks else wanted):
            least = format_bytes((fixed + needed * each) * 4 / 3)
            raise ConfigError(f"vision.memory_budget must be more than {least} for this model")
        first, growth = _rounded(tower.least_tokens), 4 if is_cpu else 2
        sizes = {min(first * growth**power, fitting, wanted) for power in range(16)}
        return TowerPlan(
            network=tower,
            lengths=tuple(sorted(sizes)),
            prefix=f"{modality}.",
            layout=layout,
            kept_bytes=budget // 4,
        )

    def outputs(self, tokens: int) -> ShapeDtypeStruct:
        shape = tokens, self.network.outputs, self.network.config.out_hidden_size
        return ShapeDtypeStruct(shape, np.float32)


class TowerRunner(EncoderRunner[NetworkPlan, TowerPlan]):
    """Its input is what the tower's `pack` gave."""

    def __init__(self, plan: NetworkPlan, encoder: TowerPlan) -> None:
        super().__init__(plan, encoder)
        self.name = f"the {encoder.prefix.removesuffix('.')} tower"

    def trace(self, network: Tower, length: int, *inputs: Any) -> Array:
        step = LayerContext(self.plan.ops, jnp.int32(0), ranks=self.plan.ranks)
        outputs = network(inputs, step, self.encoder.layout)
        return jnp.pad(outputs, [(0, length - len(outputs)), (0, 0), (0, 0)])

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        return tuple(self.encoder.network.blank(length))


def _rounded(tokens: int) -> int:
    return tokens + -tokens % _FEWEST_TOKENS
