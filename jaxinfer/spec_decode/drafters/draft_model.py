"""Drafting with a smaller model that has the same vocabulary, a token a pass."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jaxinfer.layers.basic import Head
from jaxinfer.layers.cache import RecurrentState
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.models.family import LanguageModel
from jaxinfer.spec_decode.drafters.drafter import Drafter
from jaxinfer.spec_decode.drafters.steps import DraftPass, TargetStep


class DraftModel(Drafter):
    network: LanguageModel

    def __init__(self, network: LanguageModel) -> None:
        super().__init__(network)
        self.trained_context = network.trained_context
        # A draft may not reach a recurrent state, so each pass then starts over from the anchor.
        self.runs_blocks = any(isinstance(cache, RecurrentState) for cache in network.caches())

    def follow(self, target: LanguageModel, seen: TargetStep, step: ForwardContext) -> None:
        self._run(seen.ids, seen.positions, step)

    def passes(self, tokens: Sequence[int]) -> list[DraftPass]:
        ends = range(1, len(tokens))
        if self.runs_blocks:
            return [DraftPass(tokens[:end], 0, [tokens[end]]) for end in ends]
        return [DraftPass([tokens[end - 1]], end - 1, [tokens[end]]) for end in ends]

    def __call__(
        self,
        target: LanguageModel,
        ids: Array,
        carried: Array,
        positions: Array,
        step: ForwardContext,
    ) -> Array:
        return step.ops.evaluate(
            self.network.normed(self._run(ids, positions, step), step), step.count
        )

    def full_head(self, target: LanguageModel) -> Head:
        return self.network.head

    def _run(self, ids: Array, positions: Array, step: ForwardContext) -> Array:
        known = jnp.minimum(ids, self.network.vocabulary - 1)  # the two may be padded differently
        return self.network(self.network.embed(known, step), positions, replace(step, ids=known))[
            -1
        ]
