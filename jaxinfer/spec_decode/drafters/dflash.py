"""Drafting with DFlash or DFlash2: all drafts in one pass, each from a mask in its own place."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.config.schema import MAX_DRAFT_TOKENS
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.models.dflash import DFlash
from jaxinfer.models.family import LanguageModel
from jaxinfer.spec_decode.drafters.drafter import Drafter
from jaxinfer.spec_decode.drafters.steps import DraftPass, Proposal, TargetStep


class DFlashDrafter(Drafter):
    network: DFlash
    runs_blocks = True

    def observe(self, target: LanguageModel, outputs: list[Array], step: ForwardContext) -> Array:
        """It is trained on transformers' hidden states, of which the last is normed."""
        outputs = [*outputs[:-1], step.ops.evaluate(target.normed(outputs[-1], step), step.count)]
        taps = jnp.concatenate([outputs[i] for i in self.network.config.target_layer_ids], axis=1)
        return self.network.hidden_norm(self.network.fc(taps, step), step)

    def follow(self, target: LanguageModel, seen: TargetStep, step: ForwardContext) -> None:
        self.network.store_kv(seen.features, seen.positions, step)

    def passes(self, tokens: Sequence[int]) -> list[DraftPass]:
        anchor, *drafts = tokens
        return [DraftPass([anchor, *[self.network.config.mask_token_id] * len(drafts)], 0, drafts)]

    def __call__(
        self,
        target: LanguageModel,
        ids: Array,
        carried: Array,
        positions: Array,
        step: ForwardContext,
    ) -> Array:
        x = target.embed_tokens.lookup(ids, step) * self.network.config.input_embedding_scale
        return self.network.norm(self.network(x, positions, step)[-1], step)

    def choose(self, proposal: Proposal, step: ForwardContext) -> Array:
        """DFlash2 walks from the anchor through the likeliest few tokens of each place."""
        if (selector := self.network.candidate_selector) is None:
            return super().choose(proposal, step)
        hidden, logits, offsets, anchors = proposal
        likeliest, rows = lax.top_k(logits, min(selector.candidates, logits.shape[1]))
        candidates = self.tokens_at(rows)
        previous = jnp.where(offsets[:, None] == 1, anchors[:, None], jnp.roll(candidates, 1, 0))
        best_after = (likeliest[:, None] + selector(hidden, previous, candidates, step)).argmax(-1)

        each, chosen = jnp.arange(len(rows)), best_after[:, 0]
        for _ in range(min(len(rows), MAX_DRAFT_TOKENS) - 1):  # each round settles one more place
            chosen = best_after[each, jnp.roll(chosen, 1)]
        return candidates[each, chosen]
