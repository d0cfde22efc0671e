"""What speculation adds to a step on the device.

    draft, for each pass -> the forward pass -> draw -> follow -> commit

The forward pass verifies a row's drafts as a trial, which writes their KV but no recurrent state.
KV past the accepted tokens is simply written again. `commit` takes the states through those tokens.

`sampled` holds the tokens that the latest step drew, and after them the drafts. `carried` has the
hidden state that each came from, for a drafter that goes on from it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.cache import CacheSpec
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.weights import bind, modules
from jaxinfer.runtime.chunks import Bucket
from jaxinfer.runtime.forward import Batch, resolve
from jaxinfer.runtime.speculation import Speculation
from jaxinfer.spec_decode.drafters.steps import Proposal, TargetStep

if TYPE_CHECKING:
    from flax import nnx

    from jaxinfer.layers.recurrent import Recurrent
    from jaxinfer.models.family import LanguageModel
    from jaxinfer.spec_decode.drafters.drafter import Drafter

DRAFTER = "drafter."  # before the names of its tensors

Trials = list[list[Array]]  # for each recurrent module, its inputs at the tokens with logits


class Features(NamedTuple):
    """What a drafter takes from its target's forward pass."""

    ids: Array
    features: Array


class Observed(NamedTuple):
    trials: Trials
    seen: Features | None


@dataclass(frozen=True)
class Drafting(Speculation):
    drafter: Drafter | None = None  # without one, the host supplies the drafts
    companion: tuple[str, dict[str, Any]] | None = None  # the family and config of another model

    @property
    def networks(self) -> dict[str, nnx.Module]:
        return {DRAFTER: self.drafter} if self.drafter else {}

    @property
    def identity(self) -> object:
        return "drafting", self.companion

    @property
    def trained_context(self) -> int | None:
        return self.drafter.trained_context if self.drafter else None

    def caches(self) -> list[CacheSpec]:
        return self.drafter.caches() if self.drafter else []

    def observe(
        self,
        weights: Mapping[str, Any],
        model: LanguageModel,
        ids: Array,
        outputs: list[Array],
        bucket: Bucket,
        batch: Batch,
        step: ForwardContext,
    ) -> Observed:
        seen = None
        if self.drafter:
            seen = Features(ids, bind(self.drafter, weights, DRAFTER).observe(model, outputs, step))
        return Observed(trials(model, batch, step) if bucket.verifies else [], seen)


def drafting_of(speculation: Speculation) -> Drafting:
    return speculation if isinstance(speculation, Drafting) else Drafting()


def recurrent(network: nnx.Module) -> list[Recurrent]:
    from jaxinfer.layers.recurrent import Recurrent

    return [module for _, module in modules(network) if isinstance(module, Recurrent)]


def trials(network: nnx.Module, batch: Batch, step: ForwardContext) -> Trials:
    """Once the network has run."""
    return [
        [x[batch.logits_indices] for x in step.cache.inputs[m.cache]] for m in recurrent(network)
    ]


def commit(network: nnx.Module, tried: Trials, batch: Batch, step: ForwardContext) -> None:
    """In place of tokens, the batch says which rows were accepted."""
    for module, inputs in zip(recurrent(network), tried, strict=True):
        advance = partial(module.advance, [x[batch.tokens] for x in inputs], step)
        step.on_stage(step.ranks.stage_of(module.cache.layer), advance)


def follow(
    drafter: Drafter,
    target: LanguageModel,
    observed: Features,
    sampled: Array,
    batch: Batch,
    step: ForwardContext,
) -> Array:
    """Gives `carried`."""
    (ids, features), count, rows = observed, len(batch.logits_indices), jnp.diff(batch.starts)
    ends = jnp.where(rows > 0, batch.starts[1:] - 1, len(ids))
    drawn_at = jnp.where(jnp.arange(count) < batch.num_logits, batch.logits_indices, len(ids))
    following = jnp.roll(ids, -1).at[ends].set(batch.following, mode="drop")
    following = following.at[drawn_at].set(jnp.maximum(sampled[:count], 0), mode="drop")
    drafter.follow(target, TargetStep(ids, following, batch.positions, features), step)
    return jnp.pad(
        features[batch.logits_indices, : drafter.carried], ((0, len(sampled) - count), (0, 0))
    )


def draft(
    drafter: Drafter,
    target: LanguageModel,
    drawn: tuple[Array, Array],
    places: Array,
    batch: Batch,
    step: ForwardContext,
) -> tuple[tuple[Array, Array], Array]:
    """Puts each row's draft at its place in `sampled` and `carried`. Also gives the logits."""
    sampled, carried = drawn
    ids, given = resolve(batch.tokens, sampled), carried[jnp.maximum(-1 - batch.tokens, 0)]
    hidden = drafter(target, ids, given, batch.positions, step)[batch.logits_indices]
    offsets = step.offsets(len(ids))[batch.logits_indices]
    step = replace(step, count=batch.num_logits)
    logits = (drafter.head or drafter.full_head(target))(drafter.head_input(hidden, step), step)
    tokens = drafter.choose(
        Proposal(hidden, logits, offsets, ids[batch.logits_indices - offsets]), step
    )
    tokens = step.ranks.all_max(tokens.clip(0, target.vocabulary - 1))
    sampled = sampled.at[places].set(tokens, mode="drop")
    return (sampled, carried.at[places].set(hidden[:, : drafter.carried], mode="drop")), logits
