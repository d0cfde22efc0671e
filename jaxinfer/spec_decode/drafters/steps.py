"""What passes between the runtime and a drafter."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array


class TargetStep(NamedTuple):
    """Of each token in a step of the target."""

    ids: Array
    following: Array  # the token after it
    positions: Array
    features: Array  # from `observe`


class DraftPass(NamedTuple):
    tokens: Sequence[int]
    offset: int  # of the first from the anchor's position
    drafts: Sequence[int]  # that its last tokens give


class Proposal(NamedTuple):
    """Of each draft that a pass is to give."""

    hidden: Array
    logits: Array  # over the rows of the head
    offsets: Array  # in its pass
    anchors: Array  # the first token of its pass
