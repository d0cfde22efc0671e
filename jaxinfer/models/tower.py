"""What the runtime asks of an encoder of images or audio, and the converters of its kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta, Struct
from numpy.typing import NDArray

from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.models.names import Names

Modality = Literal["vision", "audio"]  # also the key of `[model]`, and the prefix of its tensors
MODALITIES: tuple[Modality, ...] = ("vision", "audio")
PREFIXES = tuple(f"{modality}." for modality in MODALITIES)
ADAPTERS = "adapters."  # before a modality, for the tensors of the adapter that goes with it

Fields = dict[str, Any]
Size = Annotated[int, Meta(ge=1, le=2**16)]
Small = Annotated[int, Meta(ge=1, le=128)]
Token = Annotated[int, Meta(ge=0, lt=2**31)]


class Packed(NamedTuple):
    inputs: Sequence[NDArray[Any]]
    rows: NDArray[Any]  # of the outputs, for each of the frame's tokens


class Tower(nnx.Module):
    """It encodes one frame at a time: an image or a part of one, or a stretch of audio."""

    config: Any  # which has an `out_hidden_size`
    most_tokens: int  # of a frame
    least_tokens = 1  # that it is worth compiling for
    shrinks = False  # whether frames can be made smaller, to fit a budget
    is_seen_whole = False  # whether the tokens of a frame attend to each other in the text model
    outputs = 1  # for each token: its embedding, and what is added after the first text layers

    @property
    def kv(self) -> PagedKV | None:
        """Of one layer, if it attends through `EncoderContext`."""
        return None

    @property
    def rope_axes(self) -> tuple[int, ...]:
        return ()

    def token_bytes(self, attention: int) -> int:
        """Of temporaries, if attention takes so many floats for a patch."""
        raise NotImplementedError

    def blank(self, tokens: int) -> Sequence[NDArray[Any]]:
        """Inputs in the shapes that `pack` gives."""
        raise NotImplementedError

    def pack(self, patches: NDArray[Any], sizes: Sequence[int], tokens: int) -> Packed:
        """A frame, padded for the program that gives so many tokens."""
        raise NotImplementedError

    def __call__(self, inputs: Sequence[Array], step: LayerContext, layout: Any) -> Array:
        """[at most that many tokens, outputs, hidden]. `layout` is for `EncoderContext`."""
        raise NotImplementedError


@dataclass(frozen=True)
class TowerKind:
    name: str  # `kind` in its config
    modality: Modality
    config_type: type[Struct]
    model_type: Callable[[Any], Tower]
    # From a config.json, and those of the `image`, `video` and `audio` processors.
    read_config: Callable[[Fields, Mapping[str, Fields]], Fields]
    stored: str  # a pattern for the start of its tensors' names, which `names` leaves out
    names: Names
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields that may have no other value
    spare: Callable[[Any], str] | None = None  # from its config, a pattern for unneeded tensors


def table(fields: Mapping[str, Any], key: str) -> Fields:
    return found if isinstance(found := fields.get(key), dict) else {}


def padded(values: NDArray[Any], rows: int) -> NDArray[Any]:
    return np.pad(values, [(0, rows - len(values)), (0, 0)])


def packed_by_token(patches: NDArray[Any], grid: Sequence[int], side: int, tokens: int) -> Packed:
    """Patches that go token by token, with each one's column and row, and their number. The grid
    has the rows and columns of tokens, each of which has so many patches along its side."""
    row, column, down, across = np.indices((*grid, side, side), np.int32).reshape(4, -1)
    places, most = np.stack([column * side + across, row * side + down], axis=1), tokens * side**2
    count = np.array(len(patches), np.int32)
    return Packed((padded(patches, most), padded(places, most), count), np.arange(tokens))
