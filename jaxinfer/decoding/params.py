"""How one request wants its tokens chosen."""

from dataclasses import dataclass

NOT_FINITE = -1  # sampled in place of a token when a row's logits are not numbers


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    seed: int = 0  # 64 bits
