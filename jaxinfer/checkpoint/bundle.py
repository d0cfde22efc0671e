"""A model in our terms, wherever it comes from. The structs are stored in checkpoints."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct, structs

from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.config.schema import BeamScoring, EarlyStopping, LengthPenalty
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.pieces import Piece, take
from jaxinfer.quant.tensor import total_bytes

T = TypeVar("T")
Stream = Callable[[], Iterator[tuple[str, Tensor]]]
Cutter = Callable[[str, Piece], Tensor]
_Phrase = Annotated[tuple[int, ...], Meta(min_length=1)]


class GenerationDefaults(Struct, frozen=True, omit_defaults=True):
    """What the model's authors recommend. A model that gives no temperature decodes greedily."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    no_repeat_ngram_size: int | None = None
    min_length: int | None = None  # of a prompt and its reply together, as is the next
    max_length: int | None = None
    opening_token_ids: tuple[int, ...] = ()  # with which an encoder-decoder's decoder begins
    banned_token_ids: tuple[int, ...] = ()
    banned_first_token_ids: tuple[int, ...] = ()
    banned_sequences: tuple[_Phrase, ...] = ()
    sequence_bias: tuple[tuple[_Phrase, float], ...] = ()  # for the last token, after the others
    encoder_repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0  # favours the prompt's tokens
    encoder_no_repeat_ngram_size: int = 0
    sampling_temperature: Annotated[float, Meta(ge=0)] | None = None  # if only a request samples
    min_new_tokens: int | None = None  # these two win over the lengths that count the prompt
    max_new_tokens: Annotated[int, Meta(ge=0)] | None = None
    usual_length: int | None = None  # like `max_length`, but a longer prompt is still answered
    forced_bos_token_id: int | None = None  # after a prompt of one token
    forced_eos_token_id: int | None = None  # after a reply that those lengths have cut short
    stop_strings: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    num_beams: int = 1
    length_penalty: LengthPenalty = 1.0
    early_stopping: EarlyStopping | None = None
    beam_scoring: BeamScoring = "onnxruntime-genai"
    renormalize_logits: bool = False
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None
    unsupported: tuple[str, ...] = ()  # the source's keys that ask for a way of decoding we lack


class ModelInfo(Struct, frozen=True):
    name: str
    family: str
    config: dict[str, Any]  # the fields of the family's config type
    generation: GenerationDefaults = GenerationDefaults()
    bos_token_id: int | None = None  # only if prompts begin with it
    special_tokens: dict[str, str] = {}  # `bos_token` and the like, for the chat template
    closing_token_id: int | None = None  # only if bare text ends with it
    settings: dict[str, Any] = {}  # config keys that the source asks for, which a user's override
    origin: Origin | None = None
    vision: dict[str, Any] | None = None  # the config of its vision tower
    audio: dict[str, Any] | None = None
    left_out: dict[str, str] = {}  # by modality, why the source's tower was not converted


class TensorInfo(Struct, frozen=True):
    format: Format
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return total_bytes(self.format.parts(self.shape).values())


def read_each(tensors: Mapping[str, TensorInfo], cutter: Cutter) -> Iterator[tuple[str, Tensor]]:
    """The largest first, as their passing copies then come while the reader holds the least."""
    sizes = {name: info.bytes for name, info in tensors.items() if not name.startswith(TABLES)}
    half = max(sizes.values(), default=0) / 2
    for name in sorted(sizes, key=lambda name: sizes[name] <= half):
        yield name, cutter(name, Piece())
    for name in (name for name in tensors if name not in sizes):  # which a cutter leaves on disk
        yield name, take(cutter(name, Piece()), Piece())


class Stamp(NamedTuple):
    """Of the checkpoint that all of a bundle's values come from."""

    folder: Path
    digest: str  # of its manifest, and of the size and time of each file of weights


@dataclass(frozen=True)
class Bundle:
    info: ModelInfo
    tensors: dict[str, TensorInfo]
    read_tensors: Stream  # holding few at a time
    tokenizer_json: str | None = None
    chat_template: str | None = None
    cutter: Cutter | None = None  # if its source can go straight to one
    checksum: str | None = None
    stamp: Stamp | None = None

    @property
    def is_packed(self) -> bool:
        return not all(isinstance(tensor.format, Floats) for tensor in self.tensors.values())

    @property
    def is_converted(self) -> bool:
        """Or else it is a source that is only being looked at."""
        return bool(self.checksum or self.info.origin)

    def read_piece(self, name: str, piece: Piece) -> Tensor:
        if self.cutter:
            return self.cutter(name, piece)
        return take(next(tensor for n, tensor in self.read_tensors() if n == name), piece)

    def read_whole(self, name: str) -> Tensor:
        return self.read_piece(name, Piece())

    def with_info(self, **changes: Any) -> "Bundle":
        return replace(self, info=structs.replace(self.info, **changes))

    def relabelled(self, formats: Mapping[str, Format]) -> "Bundle":
        """With other formats for those tensors, which must have the same parts."""

        def relabel(name: str, tensor: Tensor) -> Tensor:
            return replace(tensor, format=formats[name]) if name in formats else tensor

        return self._mapped(formats, relabel)

    def rounded(self, formats: Mapping[str, Floats]) -> "Bundle":
        """With those tensors of floats in other types."""

        def round(name: str, tensor: Tensor) -> Tensor:
            if name not in formats:
                return tensor
            return Tensor.of_floats(tensor.parts["values"].astype(formats[name].dtype))

        return self._mapped(formats, round)

    def _mapped(
        self, formats: Mapping[str, Format], change: Callable[[str, Tensor], Tensor]
    ) -> "Bundle":
        changed = {n: TensorInfo(format, self.tensors[n].shape) for n, format in formats.items()}
        return self._derived(
            self.tensors | changed,
            lambda: ((name, change(name, t)) for name, t in self.read_tensors()),
            lambda name, piece: change(name, self.read_piece(name, piece)),
        )

    def renamed(self, prefix: str, new: str | None) -> "Bundle":
        """With another prefix on the tensors that have this one. None leaves them out."""

        def rename(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
            for name, value in named:
                if not name.startswith(prefix):
                    yield name, value
                elif new is not None:
                    yield new + name.removeprefix(prefix), value

        former = dict(rename((name, name) for name in self.tensors))
        return self._derived(
            dict(rename(self.tensors.items())),
            lambda: rename(self.read_tensors()),
            lambda name, piece: self.read_piece(former[name], piece),
        )

    def without(self, *prefixes: str) -> "Bundle":
        return reduce(lambda bundle, prefix: bundle.renamed(prefix, None), prefixes, self)

    def within(self, prefix: str) -> "Bundle":
        """Only the tensors that have that prefix, without it."""
        names = {
            name.removeprefix(prefix): name for name in self.tensors if name.startswith(prefix)
        }
        return Bundle(
            self.info,
            {name: self.tensors[whole] for name, whole in names.items()},
            lambda: ((name, self.read_whole(whole)) for name, whole in names.items()),
        )

    def joined(self, other: "Bundle", prefix: str) -> "Bundle":
        """With the other's tensors too, under that prefix."""
        other, ours, theirs = other.renamed("", prefix), self.stamp, other.stamp
        both = ours._replace(digest=ours.digest + theirs.digest) if ours and theirs else None
        return replace(self, stamp=both)._derived(
            self.tensors | other.tensors,
            lambda: chain(self.read_tensors(), other.read_tensors()),
            lambda n, piece: (other if n in other.tensors else self).read_piece(n, piece),
        )

    def _derived(self, tensors: dict[str, TensorInfo], stream: Stream, cutter: Cutter) -> "Bundle":
        """If its source can go straight to a tensor, those that are left out are never read."""
        if not self.cutter:
            return replace(self, tensors=tensors, read_tensors=stream)
        each = partial(read_each, tensors, cutter)
        return replace(self, tensors=tensors, read_tensors=each, cutter=cutter)


def shape_of(bundle: Bundle) -> dict[str, Any]:
    """By the keys of `[model.expect]`."""
    config = bundle.info.config
    return {
        "architecture": bundle.info.family,
        "num_layers": config.get("num_hidden_layers") or len(config["windows"]),
        "hidden_size": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "num_kv_heads": config.get("num_key_value_heads", config["num_attention_heads"]),
        "rope_freq_base": (config.get("rope") or {}).get("rope_theta"),
        "vocab_size": config["vocab_size"],
        "trained_context_length": config.get("max_position_embeddings"),
    }
