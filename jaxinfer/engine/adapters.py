"""Which adapter is in each slot of the LoRA pool."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxinfer.errors import RequestError

if TYPE_CHECKING:
    from jaxinfer.converters.lora_config import LoraConfig


@dataclass(frozen=True)
class Adapter:
    name: str
    slot: int
    # New at each loading, so that no context crosses even to a namesake.
    identity: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    # Of its weights. With a disk tier, contexts go by that instead, and so outlive the loading.
    digest: bytes = field(default=b"", compare=False)
    # By modality, a tensor that it has for that tower, where no adapter is applied.
    towers: Mapping[str, str] = field(default_factory=dict, compare=False)
    config: "LoraConfig | None" = field(default=None, compare=False)  # which scales its updates

    def check_serves(self, modalities: Collection[str]) -> None:
        if modality := next((modality for modality in self.towers if modality in modalities), None):
            raise RequestError(
                f"the adapter {self.name!r} changes the {modality} tower, as in "
                f"{self.towers[modality]}, which is not supported: "
                f"merge it into the model to use it with {modality}"
            )


class Slots:
    """Any thread may look, and one at a time may change them."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.loaded: dict[str, Adapter] = {}

    def get(self, name: str) -> Adapter:
        if (adapter := (loaded := self.loaded).get(name)) is None:
            others = ", ".join(loaded) or "none"
            raise RequestError(f"the adapter {name!r:.200} is not loaded (loaded: {others})")
        return adapter

    def vacancy(self, name: str) -> Adapter:
        if not (isinstance(name, str) and name):
            raise RequestError("an adapter's name must be a string, and not empty")
        if name in self.loaded:
            raise RequestError(f"the adapter {name!r} is loaded already")
        if not (free := set(range(self._count)) - {a.slot for a in self.loaded.values()}):
            raise RequestError(
                f"there is no room for the adapter {name!r}: engine.max_adapters is {self._count}"
            )
        return Adapter(name, min(free))

    def add(self, adapter: Adapter) -> None:
        self.loaded = self.loaded | {adapter.name: adapter}

    def remove(self, adapter: Adapter) -> None:
        self.loaded = {name: a for name, a in self.loaded.items() if a != adapter}
