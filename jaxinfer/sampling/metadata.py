"""What the host asks of one row of logits, and what it gets back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxinfer.ops.sampling import SamplingRow

MAX_RANKED = 32  # tokens in a ranking

# An edit changes one token's logit: it adds `bias`, applies a repetition `penalty`, adds `shift`.
EDIT = np.dtype([("token", "i4"), ("bias", "f4"), ("penalty", "f4"), ("shift", "f4")])
BANNED = -1e30  # a shift. It is finite, so that a ban yields when no other token is allowed

Mask = NDArray[np.uint32]  # bit i of word w allows token 32 * w + i
Keepable = Literal["logits", "hidden_states", "attention"]  # the last is to a watched source
# Before or after the edits and the mask, then after the temperature, and then after the filters.
Stage = Literal["before", "after", "tempered", "sampled"]


def has_token(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


@dataclass(slots=True)
class SamplingMetadata:
    draw: SamplingRow
    edits: NDArray[np.void] | None = None  # at most one for a token
    mask: Mask | None = None
    ranked: Stage | None = None
    keeps: Keepable | None = None
    edits_logprobs: bool = False  # and not the logits themselves

    def allows(self, token: int) -> bool:
        if self.draw.forced >= 0:
            return bool(token == self.draw.forced)
        return self.mask is None or has_token(self.mask, token)


UNUSED = SamplingMetadata(SamplingRow(forced=0))


class TopLogprobs(NamedTuple):
    """Log-probabilities."""

    chosen: float
    likeliest: list[tuple[int, float]]
    log_total: float = 0.0  # what was subtracted from the logits to give them


class SamplerOutput(NamedTuple):
    token: int
    ranking: TopLogprobs | None = None
    kept: NDArray[np.float32] | None = None
