"""A mixture of experts: many small MLPs, of which each token goes through a few."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import MLP, SQUARED_RELU, Axis, GatedMLP, Linear, project
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.sharding import (
    PADDING,
    Partition,
    Replicated,
    Sharded,
    Sharder,
    ShardSpec,
    nested,
)
from jaxinfer.layers.weights import declare
from jaxinfer.ops import SWIGLU, Gating, Input, host_experts

Count = Annotated[int, Meta(ge=1, le=4096)]


class SigmoidRouting(Struct, frozen=True, forbid_unknown_fields=True):
    """Each expert is scored by itself."""

    gain: float = 1.0
    groups: Count = 1  # of neighbours. Only those whose best two score the most are chosen from
    chosen_groups: Count = 1
    has_bias: bool = True  # which evens out their load, and sways only the choice
    floor: float = 1e-20  # is added to the total of the shares


class MoEConfig(Struct, frozen=True, forbid_unknown_fields=True):
    experts: Count
    chosen: Annotated[int, Meta(ge=1, le=64)]
    size: Annotated[int, Meta(ge=1, le=2**20)]
    normalize: bool  # whether the shares of the chosen sum to 1
    shared_size: Annotated[int, Meta(ge=0, le=2**20)] = 0  # of an expert for every token
    gates_shared: bool = True  # whether that has a share of its own. With `sigmoid` it never has
    has_biases: bool = False  # in the router's map, and the experts'
    sigmoid: SigmoidRouting | None = None  # or else a softmax

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")
        if (its := self.sigmoid) and its.chosen_groups != its.groups:
            size, rest = divmod(self.experts, its.groups)
            if rest or size < 2 or not self.chosen <= its.chosen_groups * size <= self.experts:
                raise ValueError("n_group and topk_group do not fit the number of experts")


class StackedLinear(nnx.Module):
    """A matrix for each expert, one below the other."""

    def __init__(self, experts: int, inputs: Axis, outputs: Axis) -> None:
        self.weight = declare(outputs, inputs, experts=experts)


class Experts(Sharded):
    def __init__(self, mixture: MoEConfig, hidden: Axis, gating: Gating = SWIGLU) -> None:
        count, inner = mixture.experts, ("mlp", mixture.size)
        self.gate_proj = None if gating == SQUARED_RELU else StackedLinear(count, hidden, inner)
        self.up_proj = StackedLinear(count, hidden, inner)
        self.down_proj = StackedLinear(count, inner, hidden)
        if mixture.has_biases:
            self.gate_bias, self.up_bias = (declare(("inners", count * inner[1])) for _ in "gu")
            self.down_bias = declare(("outputs", count * hidden[1]))
        self.width = hidden[1]
        self.mixture, self.count, self.gating = mixture, count, gating
        self.is_on_host = False

    def shard(self, sharder: Sharder) -> ShardSpec:
        groups = sharder.ranks.ep
        each = sharder.ranks.tp // groups
        experts = Partition.even(self.count, groups)
        self.count = experts.size
        inner = sharder.columns(self.down_proj, each).in_each_of(groups)
        held, is_first = experts.held.repeat(each, axis=0), np.arange(sharder.ranks.tp) % each == 0
        outputs = np.where(is_first[:, None], np.arange(self.width), PADDING)  # as they are summed
        return {
            "experts": Partition(experts.total, held),
            "mlp": inner,
            "inners": Partition(experts.total * inner.total, nested(held, inner.held, inner.total)),
            "outputs": Partition(experts.total * self.width, nested(held, outputs, self.width)),
        }

    def __call__(self, x: Input, ids: Array, topk_weights: Array, step: ForwardContext) -> Array:
        stacks = [s.weight.get_value() for s in (self.gate_proj, self.up_proj, self.down_proj) if s]
        biases = []
        if self.mixture.has_biases:
            biases = [its.get_value() for its in (self.gate_bias, self.up_bias, self.down_bias)]
        if (groups := step.ranks.ep) > 1:
            own = ids - step.ranks.group(groups) * self.count
            ids = jnp.where((own >= 0) & (own < self.count), own, self.count)
        if self.is_on_host:
            ids, stacks, biases = host_experts.fetch(ids, stacks, biases, step.count)
        return step.ops.mix_experts(x, ids, topk_weights, stacks, step.count, self.gating, biases)


class MixtureOfExperts(Replicated):
    def __init__(self, hidden: Axis, mixture: MoEConfig, gating: Gating = SWIGLU) -> None:
        self.mixture = mixture
        self.router = Linear(hidden, ("gates", mixture.experts), bias=mixture.has_biases)
        self.experts = Experts(mixture, hidden, gating)
        shared, is_gated = (
            ("mlp", mixture.shared_size),
            mixture.shared_size and mixture.gates_shared,
        )
        self.shared_expert = GatedMLP(hidden, shared) if mixture.shared_size else None
        self.shared_expert_gate = Linear(hidden, ("gates", 1)) if is_gated else None

    def __call__(self, x: Input, step: ForwardContext) -> Array:
        mixture, shared = self.mixture, self.shared_expert
        maps = [self.shared_expert_gate, shared.gate_proj, shared.up_proj] if shared else []
        scores, *others = project(x, step, self.router, *filter(None, maps))
        ids, topk_weights = step.ops.route(scores, mixture.chosen, mixture.normalize, step.count)
        out = self.experts(x, ids, topk_weights, step)
        if shared:
            *share, gate, up = others
            out += (jax.nn.sigmoid(*share) if share else 1) * shared.finish(gate, up, step)
        return out


class SigmoidMixtureOfExperts(Replicated):
    def __init__(self, hidden: Axis, mixture: MoEConfig, gating: Gating = SWIGLU) -> None:
        assert mixture.sigmoid
        self.mixture, self.routing = mixture, mixture.sigmoid
        self.router = Linear(hidden, ("gates", mixture.experts))
        self.bias = declare(("gates", mixture.experts)) if self.routing.has_bias else None
        self.experts = Experts(mixture, hidden, gating)
        shared = "mlp", mixture.shared_size
        if gating == SQUARED_RELU:
            self.shared_expert: Any = MLP(hidden, shared, bias=False, activation="relu2")
        else:
            self.shared_expert = GatedMLP(hidden, shared, gating=gating) if shared[1] else None

    def __call__(self, given: Input, step: ForwardContext) -> Array:
        x = step.ops.evaluate(given, step.count)
        routed = self.routed(x, *self._choose(x, step), step)
        return routed + self.shared_expert(x, step) if self.shared_expert else routed

    def routed(self, x: Array, ids: Array, topk_weights: Array, step: ForwardContext) -> Array:
        return self.experts(x, ids, topk_weights, step)

    def _choose(self, x: Array, step: ForwardContext) -> tuple[Array, Array]:
        mixture, routing, scores = self.mixture, self.routing, jax.nn.sigmoid(self.router(x, step))
        swayed = scores if self.bias is None else scores + self.bias.get_value()
        if routing.chosen_groups < routing.groups:
            swayed = _in_best_groups(swayed, routing)
        ids, _ = step.ops.route(swayed, mixture.chosen, True, step.count)
        shares = jnp.take_along_axis(scores, ids, axis=1, mode="clip")
        shares /= shares.sum(axis=1, keepdims=True) + routing.floor if mixture.normalize else 1
        return ids, shares * routing.gain


def _in_best_groups(scores: Array, routing: SigmoidRouting) -> Array:
    """With the others far below. It counts and masks, as a GPU would launch kernels to sort."""
    groups, each = scores.reshape(len(scores), routing.groups, -1), np.arange(routing.groups)
    is_best = jnp.arange(groups.shape[2]) == groups.argmax(axis=2, keepdims=True)
    own = (groups.max(axis=2) + jnp.where(is_best, -jnp.inf, groups).max(axis=2))[..., None]
    ahead = jnp.where(each < each[:, None], own.mT >= own, own.mT > own).sum(axis=2, keepdims=True)
    return jnp.where(ahead < routing.chosen_groups, groups, -1e30).reshape(scores.shape)


def mixture_of_experts(hidden: Axis, mixture: MoEConfig, gating: Gating = SWIGLU) -> nnx.Module:
    return (SigmoidMixtureOfExperts if mixture.sigmoid else MixtureOfExperts)(
        hidden, mixture, gating
    )
