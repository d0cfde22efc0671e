"""What the runtime asks of a network that drafts tokens for another, its target.

A drafter follows every step of its target, to keep its own cache in step. To draft, it runs one or
more passes from the anchor: the newest token, which the target has yet to read.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Axis, Head, caches_of
from jaxinfer.layers.cache import CacheSpec
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.weights import declare
from jaxinfer.models.family import LanguageModel
from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.spec_decode.drafters.steps import DraftPass, Proposal, TargetStep


class ProposalHead(Head):
    """A head for drafting alone, with rows for just some tokens."""

    def __init__(self, hidden: Axis, rows: int) -> None:
        super().__init__(hidden, ("vocabulary", rows))
        self.tokens = declare(("tokens", rows))


class Drafter(nnx.Module):
    runs_blocks = False  # whether a pass may have several tokens
    trained_context: int | None = None  # if it has one of its own
    carried = 0  # how much of a hidden state goes on to the next pass, beside its token

    def __init__(self, network: Any) -> None:
        self.network = network
        self.head: ProposalHead | None = nnx.data(None)

    def caches(self) -> list[CacheSpec]:
        return caches_of(self)

    def observe(self, target: LanguageModel, outputs: list[Array], step: ForwardContext) -> Array:
        """What it needs of the outputs of the target's layers, as [tokens, features]."""
        return outputs[0][:, :0]

    def follow(self, target: LanguageModel, seen: TargetStep, step: ForwardContext) -> None:
        raise NotImplementedError

    def passes(self, tokens: Sequence[int]) -> list[DraftPass]:
        """For an anchor and its drafts. The numbers only stand for them."""
        raise NotImplementedError

    def __call__(
        self,
        target: LanguageModel,
        ids: Array,
        carried: Array,
        positions: Array,
        step: ForwardContext,
    ) -> Array:
        """One pass, up to the hidden state."""
        raise NotImplementedError

    def head_input(self, hidden: Array, step: ForwardContext) -> Array:
        return hidden

    def full_head(self, target: LanguageModel) -> Head:
        return target.head

    def choose(self, proposal: Proposal, step: ForwardContext) -> Array:
        """A token for each draft. Padding is forced, which spares searching it."""
        is_real = jnp.arange(len(proposal.logits))[:, None] < step.count
        settings = jnp.where(is_real, jnp.array(SamplingRow()), jnp.array(SamplingRow(forced=0)))
        return self.tokens_at(step.ops.sample(proposal.logits, settings, greedy=True))

    def tokens_at(self, rows: Array) -> Array:
        """Of the head."""
        if self.head is None:
            return rows
        return jnp.asarray(self.head.tokens.get_value())[rows].astype(jnp.int32)
