"""A model in our terms, wherever it comes from. The structs are stored in checkpoints."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from jaxinfer.quant import Format, Tensor


class GenerationDefaults(Struct, frozen=True, omit_defaults=True):
    """What the model's authors recommend. A model that gives no temperature decodes greedily."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


class ModelInfo(Struct, frozen=True):
    name: str
    family: str
    config: dict[str, Any]  # the fields of the family's config type
    generation: GenerationDefaults = GenerationDefaults()
    bos_token_id: int | None = None  # only if prompts begin with it
    special_tokens: dict[str, str] = {}  # `bos_token` and the like, for the chat template


class TensorInfo(Struct, frozen=True):
    format: Format
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Bundle:
    info: ModelInfo
    tensors: dict[str, TensorInfo]
    read_tensors: Callable[[], Iterator[tuple[str, Tensor]]]  # holding few at a time
    tokenizer_json: str | None = None
    chat_template: str | None = None
