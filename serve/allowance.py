"""An amount that a server's requests share, such as the memory of their bodies."""

from jaxinfer.serve.errors import Refused


class Allowance:
    """Whoever is alone may pass it, as trying again later would not help."""

    def __init__(self, size: int, refusal: str) -> None:
        self._size, self._refusal = size, refusal
        self._taken, self._shares = 0, dict[object, int]()

    def hold(self, owner: object, amount: int) -> None:
        """In place of what the owner held before."""
        others = self._taken - (own := self._shares.get(owner, 0))
        if others and amount > max(own, self._size - others):
            raise Refused(429, "server_overloaded", self._refusal)
        self._taken, self._shares[owner] = others + amount, amount

    def add(self, owner: object, amount: int) -> None:
        self.hold(owner, self._shares.get(owner, 0) + amount)

    def release(self, owner: object) -> None:
        self._taken -= self._shares.pop(owner, 0)
