"""The file that describes a checkpoint."""

import msgspec

from jaxinfer.checkpoint.bundle import ModelInfo, TensorInfo
from jaxinfer.checkpoint.layout import TABLES, Version


class Shard(msgspec.Struct):
    tensors: list[str]
    bytes: int  # of its files, which shows an interrupted copy before anything is read


class Manifest(Version):
    model: ModelInfo
    tensors: dict[str, TensorInfo]
    shards: list[Shard]  # in weights/0, weights/1, ...
    checksum: str | None = None  # of the values, by which ranks know that they have one model

    def __post_init__(self) -> None:
        held = sorted(name for name in self.tensors if not name.startswith(TABLES))
        if sorted(name for shard in self.shards for name in shard.tensors) != held:
            raise ValueError("its shards do not hold its tensors")
