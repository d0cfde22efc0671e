"""How each row's token is to be sampled. The settings are data, so no choice of them compiles."""

from typing import Any, NamedTuple

NOT_FINITE = -1  # drawn in place of a token when a row's logits are not numbers


class SamplingRow(NamedTuple):
    """One row of a float32 table. In a program, each field is a column of it."""

    temperature: Any = 0.0  # 0 is greedy
    top_k: Any = 0  # 0 is no limit
    top_p: Any = 1.0
    min_p: Any = 0.0
    # A draw picks a strip of tokens and then one in it, to avoid one long running sum.
    strip_uniform: Any = 0.0
    token_uniform: Any = 0.0
    forced: Any = -1  # a token that is taken whatever the logits, if it is not negative
