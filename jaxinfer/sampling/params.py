"""How one request wants its tokens chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jaxinfer.config.schema import BeamScoring, EarlyStopping
from jaxinfer.sampling.metadata import EDIT


class Biases(dict[int, float]):
    """By token. They may cover the vocabulary, so all of a request's replies share them."""

    @cached_property
    def edits(self) -> NDArray[np.void]:
        """In the order of their tokens."""
        return np.array([(token, self[token], 1, 0) for token in sorted(self)], EDIT)


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits
    presence_penalty: float = 0.0  # this and the next count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # this and the next count the prompt's too
    no_repeat_ngram_size: int = 0
    min_tokens: int = 0  # of the reply, before a token may end it
    logit_bias: Biases = field(default_factory=Biases)
    first_bias: Mapping[int, float] = field(default_factory=dict)  # for the reply's first token
    # For the token that would complete each sequence.
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)
    token_penalties: Mapping[int, float] = field(default_factory=dict)  # beside that for repetition
    repeat_last_n: int | None = None  # the three penalties count so many last tokens; -1 is all

    @property
    def edits_logits(self) -> bool:
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty != 1
        tables = self.logit_bias, self.first_bias, self.sequence_bias, self.token_penalties
        return any((*penalties, *tables, self.no_repeat_ngram_size, self.min_tokens))


@dataclass(frozen=True)
class BeamParams:
    width: int
    length_penalty: float = 1.0
    early_stopping: EarlyStopping = True
    scoring: BeamScoring = "onnxruntime-genai"
    # Only transformers' scoring takes these.
    renormalizes: bool = False  # after the penalties
    forced_tokens: int = 0  # at the end of the prompt, which count as generated
    forces_end: bool = False  # whether a sequence that is cut short counts an end token
