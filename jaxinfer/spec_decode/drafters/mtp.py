"""Drafting with the target's own layer for multi-token prediction, a token a pass."""

from collections.abc import Sequence
from itertools import pairwise

from jax import Array

from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.predictor import Predictor
from jaxinfer.layers.rope import Angles
from jaxinfer.models.decoder import DecoderStack
from jaxinfer.models.family import LanguageModel
from jaxinfer.spec_decode.drafters.drafter import Drafter
from jaxinfer.spec_decode.drafters.steps import DraftPass, TargetStep


class MTP(Drafter):
    """Its KV at a position depends on the next token too. So after a cache hit the last of it may
    be for another token, which can only cost a draft.
    """

    network: Predictor

    def __init__(self, network: Predictor) -> None:
        super().__init__(network)
        self.carried = network.width

    def observe(self, target: LanguageModel, outputs: list[Array], step: ForwardContext) -> Array:
        return self.network.state_of(outputs[-1], target.normed(outputs[-1], step), step)

    def follow(self, target: LanguageModel, seen: TargetStep, step: ForwardContext) -> None:
        embedded, angles = target.embed(seen.following, step), _angles(target, seen.positions, step)
        self.network.store_kv(embedded, seen.features, angles, step)

    def passes(self, tokens: Sequence[int]) -> list[DraftPass]:
        return [
            DraftPass([given], at, [draft])
            for at, (given, draft) in enumerate(pairwise(tokens), -1)
        ]

    def __call__(
        self,
        target: LanguageModel,
        ids: Array,
        carried: Array,
        positions: Array,
        step: ForwardContext,
    ) -> Array:
        return self.network(
            target.embed(ids, step), carried, _angles(target, positions, step), step
        )

    def head_input(self, hidden: Array, step: ForwardContext) -> Array:
        return self.network.head_input(hidden, step)


def _angles(target: LanguageModel, positions: Array, step: ForwardContext) -> Angles:
    assert isinstance(target, DecoderStack)
    return target.angles(target.config.rope, positions, step)
