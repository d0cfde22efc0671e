"""Cutting a long text into contexts, to score it or to calibrate on it."""


def windows_of(ids: list[int], bos: int | None, limit: int | None, size: int) -> list[list[int]]:
    """Each begins with BOS, or for a model without one, with the token before its own."""
    ids = (ids if bos is None else [bos, *ids])[: limit and limit + 1]
    starts = range(1, len(ids), size)
    return [[ids[at - 1] if bos is None else bos, *ids[at : at + size]] for at in starts]
