"""A mixture of experts: many small MLPs, of which each token goes through a few."""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import Axis, GatedMLP, Linear, project
from jaxinfer.layers.shares import Divider, Division, Shares
from jaxinfer.layers.step import Step
from jaxinfer.layers.weights import declare
from jaxinfer.ops import Input


class Mixture(Struct, frozen=True, forbid_unknown_fields=True):
    experts: Annotated[int, Meta(ge=1, le=4096)]
    chosen: Annotated[int, Meta(ge=1, le=64)]
    size: Annotated[int, Meta(ge=1, le=2**20)]
    normalize: bool  # whether the shares of the chosen sum to 1
    shared_size: Annotated[int, Meta(ge=0, le=2**20)] = 0  # of an expert for every token

    def __post_init__(self) -> None:
        if self.chosen > self.experts:
            raise ValueError("num_experts_per_tok exceeds num_experts")


class Stack(nnx.Module):
    """A matrix for each expert, one below the other."""

    def __init__(self, experts: int, inputs: Axis, outputs: Axis) -> None:
        self.weight = declare(outputs, inputs, experts=experts)


class Experts(nnx.Module):
    def __init__(self, count: int, hidden: Axis, inner: Axis) -> None:
        self.gate_proj, self.up_proj = Stack(count, hidden, inner), Stack(count, hidden, inner)
        self.down_proj = Stack(count, inner, hidden)
        self.count = count

    def divide(self, divider: Divider) -> Division:
        groups = divider.ranks.ep
        each = divider.ranks.tp // groups
        experts = Shares.even(self.count, groups)
        self.count = experts.size
        inner = divider.columns(self.down_proj, each).in_each_of(groups)
        return {"experts": Shares(experts.total, experts.held.repeat(each, axis=0)), "mlp": inner}

    def __call__(self, x: Array, ids: Array, shares: Array, step: Step) -> Array:
        stacks = [s.weight.get_value() for s in (self.gate_proj, self.up_proj, self.down_proj)]
        if (groups := step.ranks.ep) > 1:
            is_own = ids // self.count == step.ranks.group(groups)
            ids = jnp.where(is_own, ids % self.count, self.count)
        return step.ops.mix_experts(x, ids, shares, stacks, step.count)


class MixtureOfExperts(nnx.Module):
    def __init__(self, hidden: Axis, mixture: Mixture) -> None:
        self.mixture = mixture
        self.router = Linear(hidden, ("gates", mixture.experts))
        self.experts = Experts(mixture.experts, hidden, ("mlp", mixture.size))
        shared = ("mlp", mixture.shared_size)
        self.shared_expert = GatedMLP(hidden, shared) if mixture.shared_size else None
        self.shared_expert_gate = Linear(hidden, ("gates", 1)) if mixture.shared_size else None

    def __call__(self, given: Input, step: Step) -> Array:
        x, mixture = step.ops.evaluate(given, step.count), self.mixture
        scores, *shared = project(x, step, *filter(None, [self.router, self.shared_expert_gate]))
        ids, shares = step.ops.route(scores, mixture.chosen, mixture.normalize, step.count)
        out = self.experts(x, ids, shares, step)
        if self.shared_expert:
            out += jax.nn.sigmoid(shared[0]) * self.shared_expert(x, step)
        return out
