"""Linear maps, embeddings, norms and MLPs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.cache import CacheSpec
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Partition, Replicated, Sharded, Sharder, ShardSpec
from jaxinfer.layers.weights import declare, modules
from jaxinfer.ops import SWIGLU, Gated, Gating, Input, Normed

Axis = tuple[str, int]  # a logical name and a size

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
SQUARED_RELU = Gating("relu")  # for what is its own gate


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, outputs: Axis, *, bias: bool = False) -> None:
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None
        self.inputs, self.outputs = inputs, outputs
        self.adapter_offset: int | None = None  # in a slot of the LoRA pool
        self.order: nnx.Param[Array] | None = nnx.data(None)

    def reorder(self, columns: int) -> None:
        """Declares a vector of the input that each column takes. Past the last, that is zero."""
        self.order = declare((self.inputs[0], columns))

    def __call__(self, x: Input, step: LayerContext) -> Array:
        return project(x, step, self)[0]


def project(x: Input, step: LayerContext, *linears: Linear) -> list[Array]:
    """Applies several linear maps to one input, in a single kernel call."""
    if (adapters := step.adapters) is None:
        return _products(x, step, *linears)
    plain, offsets = step.ops.evaluate(x, step.count), [m.adapter_offset for m in linears]
    outs = _products(plain, step, *linears)
    if None in offsets:
        return outs
    return step.ops.adapt(plain, outs, adapters, cast(list[int], offsets), step.count)


def _products(x: Input, step: LayerContext, *linears: Linear) -> list[Array]:
    if len(linears) > 1 and any(linear.order is not None for linear in linears):
        return [_products(x, step, linear)[0] for linear in linears]
    if (order := linears[0].order) is not None:
        x = _reordered(x, jnp.asarray(order.get_value()).astype(jnp.int32), step)
    weights = [linear.weight.get_value() for linear in linears]
    biases = [None if linear.bias is None else linear.bias.get_value() for linear in linears]
    return step.ops.project(x, weights, step.count, biases)


def _reordered(x: Input, order: Array, step: LayerContext) -> Input:
    if isinstance(x, Normed):
        return Normed(x.total[:, order], jnp.asarray(x.weight)[order], x.epsilon)
    x = x if isinstance(x, Gated) else step.ops.evaluate(x, step.count)
    return jax.tree.map(lambda array: jnp.take(array, order, axis=1, fill_value=0), x)


class FusedLinears(nnx.Module):
    """It has linear maps that always take one input together, so they may be stored as one."""

    joined: tuple[str, ...]  # their attributes, in the order in which they are applied

    def maps(self) -> dict[str, Linear]:
        return {name: getattr(self, name) for name in self.joined}

    def project(self, x: Input, step: LayerContext) -> list[Array]:
        return project(x, step, *self.maps().values())


def joins(networks: Mapping[str, nnx.Module]) -> list[list[str]]:
    """The names of their weights. The networks are given by the prefix of those."""
    return [
        [f"{path}.{name}.weight" for name in module.maps()]
        for prefix, network in networks.items()
        for path, module in modules(network, prefix)
        if isinstance(module, FusedLinears)
    ]


class Head(Linear, Sharded):
    """A row for each token. Every rank gets all of its outputs."""

    def __init__(self, inputs: Axis, outputs: Axis) -> None:
        super().__init__(inputs, outputs)
        self.rows = outputs[1]

    def shard(self, sharder: Sharder) -> ShardSpec:
        return {self.outputs[0]: Partition.even(self.rows, sharder.ranks.tp)}

    def __call__(self, x: Input, step: LayerContext) -> Array:
        own = super().__call__(x, replace(step, ops=step.ops.for_logits()))
        return step.ranks.all_gather(own)[:, : self.rows]


class Embedding(Head):
    """Called as a linear map, it is the tied output head."""

    def lookup(self, ids: Array, step: LayerContext) -> Array:
        table, ranks, held = self.weight.get_value(), step.ranks, self.outputs[1]
        if ranks.tp == 1:
            return step.ops.embed(table, ids, step.count)
        is_own = ids // held == ranks.group(ranks.tp)
        found = step.ops.embed(table, ids % held, step.count)
        return ranks.all_reduce(jnp.where(is_own[:, None], found, 0))


class RMSNorm(Replicated):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight = declare(axis)
        self.epsilon = epsilon

    def __call__(self, x: Array, step: LayerContext) -> Array:
        return step.ops.rms_norm(x, self.weight.get_value(), self.epsilon, step.count)

    def given(self, x: Array, mean_square: Array) -> Array:
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * self.weight.get_value()

    def of(self, x: Array, plus: Array | None = None) -> Normed:
        """The same, of x or of that sum, as the input of a linear map."""
        return Normed(x, self.weight.get_value(), self.epsilon, plus)


def unit_rms(x: Array, epsilon: float) -> Array:
    """The norm without a weight."""
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)


class LayerNorm(Replicated):
    def __init__(self, axis: Axis, epsilon: float, *, bias: bool = True) -> None:
        self.weight = declare(axis)
        self.bias = declare(axis) if bias else None
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        x = unit_rms(x - x.mean(axis=-1, keepdims=True), self.epsilon)
        return x * self.weight.get_value() + (0 if self.bias is None else self.bias.get_value())

    def of_sum(self, xs: list[Array], step: LayerContext) -> Array:
        """The same of several [tokens, width], by the kernels."""
        bias = None if self.bias is None else self.bias.get_value()
        return step.ops.layer_norm(xs, self.weight.get_value(), bias, self.epsilon, step.count)


class MLP(Sharded):
    def __init__(
        self, hidden: Axis, inner: Axis, *, bias: bool = True, activation: str = "gelu_new"
    ) -> None:
        self.activation = activation
        self.up_proj = Linear(hidden, inner, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)

    def shard(self, sharder: Sharder) -> ShardSpec:
        return {"mlp": sharder.columns(self.down_proj, sharder.ranks.tp)}

    def __call__(self, x: Input, step: LayerContext) -> Array:
        up = self.up_proj(x, step)
        if self.activation == "relu2":
            return self.down_proj(SQUARED_RELU(up, up), step)
        return self.down_proj(ACTIVATIONS[self.activation](up), step)


class GatedMLP(FusedLinears, Sharded):
    joined = "gate_proj", "up_proj"

    def __init__(
        self, hidden: Axis, inner: Axis, *, bias: bool = False, gating: Gating = SWIGLU
    ) -> None:
        self.gating = gating
        self.gate_proj = Linear(hidden, inner, bias=bias)
        self.up_proj = Linear(hidden, inner, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)

    def shard(self, sharder: Sharder) -> ShardSpec:
        return {"mlp": sharder.columns(self.down_proj, sharder.ranks.tp)}

    def __call__(self, x: Input, step: LayerContext) -> Array:
        gate, up = self.project(x, step)
        return self.finish(gate, up, step)

    def finish(self, gate: Array, up: Array, step: LayerContext) -> Array:
        return self.down_proj(self.gating(gate, up), step)


class Stateful(nnx.Module):
    """A module that keeps something between steps."""

    cache: CacheSpec


def caches_of(network: nnx.Module) -> list[CacheSpec]:
    """Several modules may share one."""
    return [*dict.fromkeys(m.cache for _, m in modules(network) if isinstance(m, Stateful))]
