"""The lengths at which a prompt's context is kept, since later prompts are likely to part there."""

from collections.abc import Collection, Sequence

from jaxinfer.quant.kv import PAGE_TOKENS

_OPENING_TOKENS = 32  # the most that a template puts between the last turn and the reply


def snapshots(prompt: Sequence[int], turn_ends: Collection[int], interval: int) -> list[int]:
    """After the first turn, before the last, and before the reply. Less than a page is not kept."""
    turns = [at for at, token in enumerate(prompt[:-1], 1) if token in turn_ends]
    is_near = bool(turns) and turns[-1] + _OPENING_TOKENS >= len(prompt)
    last = turns.pop() if is_near else len(prompt) - 1
    chosen = {*turns[:1], *turns[-1:], last, *range(interval, last, interval)}
    return sorted(at for at in chosen if at >= min(PAGE_TOKENS, interval))
