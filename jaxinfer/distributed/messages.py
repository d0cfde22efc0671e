"""All that node 0 and a worker say to each other, in the order in which it first comes."""

from typing import Any

from msgspec import Struct
from numpy import ndarray

from jaxinfer.config.schema import Settings
from jaxinfer.platform.device import Kind
from jaxinfer.runtime.chunks import Chunk, Copy
from jaxinfer.sampling.metadata import TopLogprobs


class Orders(Struct):
    """On the standard input of a worker that node 0 starts."""

    settings: Settings
    key: str


class Message(Struct, tag=True):
    pass


class Hello(Message):
    """Its form must never change, so that any version can be told why it is refused."""

    rank: int
    key: str
    facts: dict[str, str]  # that all ranks must have in common


class Welcome(Message):
    pass


class Opened(Message):
    facts: dict[str, str]
    host: str  # the same for the ranks of one machine
    address: str  # where it would run JAX's coordination service


class Join(Message):
    address: str
    neighbours: int  # the ranks on its machine


class Joined(Message):
    device: Kind


class Load(Message):
    memory: int  # of the smallest device
    max_adapters: int | None
    max_adapter_rank: int | None
    compile_all: bool


class Checked(Message):
    """From each worker, the kernels that failed there. Then from node 0, all of those."""

    faults: dict[str, str]


class Loaded(Message):
    facts: dict[str, str]
    blocks: int
    max_context: int


class Forward(Message):
    chunks: list[Chunk]
    copies: list[Copy]


class Drafted(Message):
    """The first rank of a replica sends it, if a network has made drafts."""

    drafts: list[list[int]]


class Sample(Message):
    metadata: list[tuple[list[float], ndarray | None, ndarray | None, Any, Any, bool]]


class Sampled(Message):
    """From the first rank, too."""

    output: list[tuple[int, TopLogprobs | None, ndarray | None]]


class Commit(Message):
    accepted: list[int]


class WriteAdapter(Message):
    slot: int
    weights: dict[str, tuple[ndarray, ndarray]]


class Heartbeat(Message):
    pass


class Stop(Message):
    pass


class Fault(Message):
    """From either side, as its last."""

    reason: str
