"""A mixture of experts: many small MLPs, of which each token goes through a few."""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import Axis, GatedMLP, Linear, project
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.sharding import Partition, Replicated, Sharded, Sharder, ShardSpec
from jaxinfer.layers.weights import declare
from jaxinfer.ops import SWIGLU, Gating, Input, host_experts


class MoEConfig(Struct, frozen=True, forbid_unknown_fields=True):
    experts: Annotated[int, Meta(ge=1, le=4096)]
    chosen: Annotated[int, Meta(ge=1, le=64)]
    size: Annotated[int, Meta(ge=1, le=2**20)]
    normalize: bool  # whether the shares of the chosen sum to 1
    shared_size: Annotated[int, Meta(ge=0, le=2**20)] = 0  # of an expert for every token

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")


class StackedLinear(nnx.Module):
    """A matrix for each expert, one below the other."""

    def __init__(self, experts: int, inputs: Axis, outputs: Axis) -> None:
        self.weight = declare(outputs, inputs, experts=experts)


class Experts(Sharded):
    def __init__(self, mixture: MoEConfig, hidden: Axis, gating: Gating = SWIGLU) -> None:
        count, inner = mixture.experts, ("mlp", mixture.size)
        self.gate_proj, self.up_proj = (
            StackedLinear(count, hidden, inner),
            StackedLinear(count, hidden, inner),
        )
        self.down_proj = StackedLinear(count, inner, hidden)
        self.mixture, self.count, self.gating = mixture, count, gating
        self.is_on_host = False

    def shard(self, sharder: Sharder) -> ShardSpec:
        groups = sharder.ranks.ep
        each = sharder.ranks.tp // groups
        experts = Partition.even(self.count, groups)
        self.count = experts.size
        inner = sharder.columns(self.down_proj, each).in_each_of(groups)
        return {
            "experts": Partition(experts.total, experts.held.repeat(each, axis=0)),
            "mlp": inner,
        }

    def __call__(self, x: Input, ids: Array, topk_weights: Array, step: ForwardContext) -> Array:
        stacks = [s.weight.get_value() for s in (self.gate_proj, self.up_proj, self.down_proj)]
        if (groups := step.ranks.ep) > 1:
            own = ids - step.ranks.group(groups) * self.count
            ids = jnp.where((own >= 0) & (own < self.count), own, self.count)
        if self.is_on_host:
            ids, stacks = host_experts.fetch(ids, stacks, step.count)
        return step.ops.mix_experts(x, ids, topk_weights, stacks, step.count, self.gating)


class MixtureOfExperts(Replicated):
    def __init__(self, hidden: Axis, mixture: MoEConfig) -> None:
        self.mixture = mixture
        self.router = Linear(hidden, ("gates", mixture.experts))
        self.experts = Experts(mixture, hidden)
        shared = ("mlp", mixture.shared_size)
        self.shared_expert = GatedMLP(hidden, shared) if mixture.shared_size else None
        self.shared_expert_gate = Linear(hidden, ("gates", 1)) if mixture.shared_size else None

    def __call__(self, x: Input, step: ForwardContext) -> Array:
        mixture, shared = self.mixture, self.shared_expert
        maps = [self.shared_expert_gate, shared.gate_proj, shared.up_proj] if shared else []
        scores, *others = project(x, step, self.router, *filter(None, maps))
        ids, topk_weights = step.ops.route(scores, mixture.chosen, mixture.normalize, step.count)
        out = self.experts(x, ids, topk_weights, step)
        if shared:
            share, gate, up = others
            out += jax.nn.sigmoid(share) * shared.finish(gate, up, step)
        return out


class SigmoidMixtureOfExperts(Replicated):
    """Each expert is scored by itself. A bias that evens out their load sways only the choice."""

    def __init__(self, hidden: Axis, mixture: MoEConfig, gain: float, gating: Gating) -> None:
        self.mixture, self.gain = mixture, gain
        self.router = Linear(hidden, ("gates", mixture.experts))
        self.bias = declare(("gates", mixture.experts))
        self.experts = Experts(mixture, hidden, gating)
        self.shared_expert = GatedMLP(hidden, ("mlp", mixture.shared_size), gating=gating)

    def __call__(self, given: Input, step: ForwardContext) -> Array:
        x, mixture = step.ops.evaluate(given, step.count), self.mixture
        scores = jax.nn.sigmoid(self.router(x, step))
        ids, _ = step.ops.route(scores + self.bias.get_value(), mixture.chosen, True, step.count)
        topk_weights = jnp.take_along_axis(scores, ids, axis=1, mode="clip")
        topk_weights /= topk_weights.sum(axis=1, keepdims=True) + 1e-20 if mixture.normalize else 1
        return self.experts(x, ids, topk_weights * self.gain, step) + self.shared_expert(x, step)
