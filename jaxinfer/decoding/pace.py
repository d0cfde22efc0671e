"""How many drafts are worth verifying, going by how the earlier ones fared."""

_PRIOR_HITS, _PRIOR_MISSES = 1.5, 0.5
_KEPT_BY_ROUND, _KEPT_BY_REST = 0.9, 0.995  # of the record. As it fades, drafts get another try


class Pace:
    def __init__(self) -> None:
        self._hits = self._misses = 0.0

    def count(self, most: int, least_chance: float) -> int:
        """A draft is accepted only if all before it are."""
        hits = self._hits + _PRIOR_HITS
        chance = hits / (hits + self._misses + _PRIOR_MISSES)
        return sum(chance**n > least_chance for n in range(1, most + 1))

    def record(self, drafted: int, accepted: int) -> None:
        kept = _KEPT_BY_ROUND if drafted else _KEPT_BY_REST
        self._hits = kept * self._hits + accepted
        self._misses = kept * self._misses + (accepted < drafted)
