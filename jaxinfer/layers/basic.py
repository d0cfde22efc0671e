"""Linear maps, embeddings, norms and MLPs."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.step import Step
from jaxinfer.layers.weights import declare
from jaxinfer.ops import Gated, Input, Normed

Axis = tuple[str, int]  # a logical name and a size


class Linear(nnx.Module):
    def __init__(self, inputs: Axis, outputs: Axis, *, bias: bool = False) -> None:
        self.weight = declare(outputs, inputs)
        self.bias = declare(outputs) if bias else None
        self.inputs = inputs
        self.order: nnx.Param[Array] | None = nnx.data(None)

    def reorder(self) -> None:
        """Declares that the weight's columns are shuffled, and a vector of the input each takes."""
        self.order = declare(self.inputs)

    def __call__(self, x: Input, step: Step) -> Array:
        return project(x, step, self)[0]


def project(x: Input, step: Step, *linears: Linear) -> list[Array]:
    """Applies several linear maps to one input, in a single kernel call."""
    if len(linears) > 1 and any(linear.order is not None for linear in linears):
        return [linear(x, step) for linear in linears]
    if (order := linears[0].order) is not None:
        x = _reordered(x, jnp.asarray(order.get_value()).astype(jnp.int32))
    weights = [linear.weight.get_value() for linear in linears]
    biases = [None if linear.bias is None else linear.bias.get_value() for linear in linears]
    return step.ops.project(x, weights, step.count, biases)


def _reordered(x: Input, order: Array) -> Input:
    if isinstance(x, Normed):
        return Normed(x.x[:, order], jnp.asarray(x.weight)[order], x.epsilon)
    return jax.tree.map(lambda array: array[:, order], x)


class Embedding(Linear):
    """A row for each token. Called as a linear map, it is the tied output head."""

    def lookup(self, ids: Array, step: Step) -> Array:
        return step.ops.embed(self.weight.get_value(), ids, step.count)


class RMSNorm(nnx.Module):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight = declare(axis)
        self.epsilon = epsilon

    def __call__(self, x: Array, step: Step) -> Array:
        return step.ops.rms_norm(*self.of(x), step.count)

    def of(self, x: Array) -> Normed:
        """The same, as the input of a linear map."""
        return Normed(x, self.weight.get_value(), self.epsilon)


class LayerNorm(nnx.Module):
    def __init__(self, axis: Axis, epsilon: float) -> None:
        self.weight, self.bias = declare(axis), declare(axis)
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(axis=-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon)
        return x * self.weight.get_value() + self.bias.get_value()


class MLP(nnx.Module):
    def __init__(self, hidden: Axis, inner: Axis) -> None:
        self.up_proj = Linear(hidden, inner, bias=True)
        self.down_proj = Linear(inner, hidden, bias=True)

    def __call__(self, x: Array, step: Step) -> Array:
        return self.down_proj(jax.nn.gelu(self.up_proj(x, step), approximate=True), step)


class GatedMLP(nnx.Module):
    def __init__(self, hidden: Axis, inner: Axis, *, bias: bool) -> None:
        self.gate_proj = Linear(hidden, inner, bias=bias)
        self.up_proj = Linear(hidden, inner, bias=bias)
        self.down_proj = Linear(inner, hidden, bias=bias)

    def __call__(self, x: Input, step: Step) -> Array:
        return self.down_proj(Gated(*project(x, step, self.gate_proj, self.up_proj)), step)
