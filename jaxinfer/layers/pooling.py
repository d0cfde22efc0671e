"""From the states of a text's tokens to one vector: its embedding, or the logits of its labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.config.schema import PoolingMode
from jaxinfer.layers.basic import ACTIVATIONS, Axis, LayerNorm, Linear
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.sharding import Replicated

Size = Annotated[int, Meta(ge=1, le=2**24)]
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = ACTIVATIONS | {
    "tanh": jnp.tanh,
    "identity": lambda x: x,
}


class Dense(Struct, frozen=True, forbid_unknown_fields=True):
    width: Size
    activation: Literal["identity", "tanh", "relu", "gelu"] = "identity"
    bias: bool = True
    norm_epsilon: float | None = None  # of a layer norm that follows
    norm_bias: bool = False


class Pooling(Struct, frozen=True, forbid_unknown_fields=True):
    """What sentence-transformers' modules, or a classifier's head, do around a model."""

    modes: Annotated[tuple[PoolingMode, ...], Meta(min_length=1)] = ("mean",)  # side by side
    layers: tuple[Dense, ...] = ()
    normalizes: bool = False
    labels: tuple[str, ...] = ()  # none for an embedder
    is_multi_label: bool = False
    scores_by_sigmoid: bool = True  # as a reranker
    longest: Size | None = None  # input, if less than it has positions for
    dimensions: Size | None = None  # that are kept, unless a request says
    prompts: tuple[tuple[str, str], ...] = ()  # each with its name
    default_prompt: str | None = None  # by its name
    pools_prompt: bool = True
    marks_segments: bool = True  # whether the model is told which of a pair a token is from
    lowers_case: bool = False
    template_variables: str | None = None  # as JSON, if texts go through its chat template

    def __post_init__(self) -> None:
        if self.default_prompt not in (None, "query", "document", *dict(self.prompts)):
            raise ValueError(
                f"default_prompt_name {self.default_prompt!r} is not among its prompts"
            )


class _Layer(Replicated):
    def __init__(self, inputs: Axis, dense: Dense) -> None:
        outputs, epsilon = ("pooled", dense.width), dense.norm_epsilon
        self.linear, self.activation = Linear(inputs, outputs, bias=dense.bias), dense.activation
        self.norm = LayerNorm(outputs, epsilon, bias=dense.norm_bias) if epsilon else None

    def __call__(self, x: Array, step: LayerContext) -> Array:
        x = _ACTIVATIONS[self.activation](self.linear(x, step))
        return self.norm(x) if self.norm else x


class Pooler(nnx.Module):
    def __init__(self, config: Pooling, hidden: int) -> None:
        self.config = config
        widths = [hidden * len(config.modes), *(dense.width for dense in config.layers)]
        pairs = zip(widths, config.layers, strict=False)
        self.layers = nnx.List([_Layer(("hidden", width), dense) for width, dense in pairs])
        self.width = widths[-1]

    def __call__(self, x: Array, starts: Array, firsts: Array, step: LayerContext) -> Array:
        """Text i has the tokens up to `starts[i + 1]`, and they count from `firsts[i]` on."""
        x = jnp.hstack([_pooled(mode, x, starts, firsts) for mode in self.config.modes])
        texts = jnp.count_nonzero(jnp.diff(starts)).astype(jnp.int32)
        for layer in self.layers:
            x = layer(x, replace(step, ops=step.ops.for_logits(), count=texts))
        return x


def _pooled(mode: PoolingMode, x: Array, starts: Array, firsts: Array) -> Array:
    if mode in ("cls", "lasttoken"):
        return x[firsts if mode == "cls" else starts[1:] - 1]
    each, texts = jnp.arange(len(x)), len(firsts)
    own = jnp.searchsorted(starts[1:], each, side="right", method="compare_all")
    counted = jnp.where(each >= firsts[own], own, texts)  # any other is dropped, as padding is
    if mode == "max":
        return jax.ops.segment_max(x, counted, texts)
    weights = each - starts[own] + 1.0 if mode == "weightedmean" else jnp.ones(len(x))
    sums, totals = (
        jax.ops.segment_sum(its, counted, texts) for its in (x * weights[:, None], weights)
    )
    return sums / (jnp.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)[:, None]
