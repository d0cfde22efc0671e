"""What the runtime asks of a model, and what the converters ask of its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from flax import nnx
from jax import Array

from jaxinfer.errors import ModelError
from jaxinfer.layers.basic import Embedding, Head, Linear, caches_of
from jaxinfer.layers.cache import CacheSpec
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.ngrams import NGrams
from jaxinfer.layers.pooling import Pooler, Pooling
from jaxinfer.layers.predictor import PREFIX, Predictor
from jaxinfer.layers.ranks import Ranks
from jaxinfer.layers.weights import Declared, declared_weights, modules
from jaxinfer.models.names import Names
from jaxinfer.models.task import POOLING, Task
from jaxinfer.ops import Input

REORDERED = "reordered"  # in any family's config, the linear maps whose columns are shuffled
_FIXED = {"is_causal": True, "per_layer_config": {}}


class Network(nnx.Module):
    pooler: Pooler  # only if it pools

    def token_states(
        self, ids: Array, positions: Array, segments: Array, step: ForwardContext
    ) -> Array:
        """What a pooler takes. `segments` tell a pair's second text from its first."""
        raise NotImplementedError

    def possible_weights(self) -> dict[str, Declared]:
        return declared_weights(self)


class LanguageModel(Network):
    """Three stages, so that a step can supply embeddings of its own, and skip needless logits."""

    vocabulary: int
    trained_context: int
    short_context: int | None = None  # past which LongRoPE gives a whole sequence other angles
    rope_axes: tuple[int, ...] = ()  # with a vision tower, the axis that each frequency follows
    streams: int = 1  # residual ones, which are side by side in a layer's output
    ngrams: tuple[NGrams, ...] = ()
    embed_tokens: Embedding
    lm_head: Head | None
    layers: nnx.List[Any]

    @property
    def position_axes(self) -> int:
        return 3 if self.rope_axes else 1

    @property
    def head(self) -> Head:
        return self.lm_head or self.embed_tokens

    @property
    def observable_layers(self) -> int:
        """How many, from the first, give a plain hidden state for every token."""
        return len(self.layers) if self.streams == 1 else 0

    def predictor(self) -> Predictor | None:
        """The layer for multi-token prediction that its checkpoints may have."""
        return None

    def possible_weights(self) -> dict[str, Declared]:
        predictor = self.predictor()
        return declared_weights(self) | (declared_weights(predictor, PREFIX) if predictor else {})

    def check(self, ranks: Ranks) -> None:
        """Raises a `ConfigError` if it cannot be sharded so."""

    def caches(self) -> list[CacheSpec]:
        """What its modules keep between steps."""
        return caches_of(self)

    def embed(self, ids: Array, step: ForwardContext) -> Array:
        return self.embed_tokens.lookup(ids, step)

    def with_positions(self, x: Array, positions: Array, step: ForwardContext) -> Array:
        """Embeddings, as the first layer takes them."""
        return x

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        """From embeddings [tokens, hidden] at positions [axes, tokens] to each layer's output."""
        raise NotImplementedError

    def normed(self, hidden: Array, step: ForwardContext) -> Input:
        """The last layer's output, as the head takes it."""
        raise NotImplementedError

    def token_states(
        self, ids: Array, positions: Array, segments: Array, step: ForwardContext
    ) -> Array:
        hidden = self(self.embed(ids, step), positions[None], step)[-1]
        return step.ops.evaluate(self.normed(hidden, step), step.count)

    def logits(self, hidden: Array, step: ForwardContext) -> Array:
        return self.head(self.normed(hidden, step), step)

    def alignment_attention(
        self, indices: Array, count: Array, step: ForwardContext
    ) -> Array | None:
        """Once it has run, where in their source those tokens looked, if that tells anything."""
        return None

    def after_mask(self, logits: Array) -> Array:
        """A rule of its own for choosing among the tokens that a mask has left."""
        return logits


@dataclass(frozen=True)
class Family:
    name: str  # `model_type` in a config.json, and the architecture in a GGUF
    config_type: type[msgspec.Struct]
    model_type: Callable[[Any], Network]
    read_config: Callable[[dict[str, Any]], dict[str, Any]]  # config.json to `config_type` fields
    safetensors_names: Names
    gguf_names: Names | None = None
    gguf_pairs_neighbours: bool = False  # its GGUFs reorder q and k, for RoPE on pairs (2i, 2i + 1)
    aliases: tuple[str, ...] = ()  # where those differ from `name`
    safetensors_predictor_names: Names | None = None
    gguf_predictor_names: Names | None = None  # as if its block were number 0
    proposal_rows: int | None = None  # how many tokens an optimized proposal head keeps, if not all
    tower: str | None = None  # the kind of vision tower that it may have
    audio_tower: str | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # by modality, the name of its own
    task: Task = Task.GENERATE
    spare: Callable[[dict[str, Any]], str] | None = None  # `Names.unused`, as far as it varies
    mlx_names: Names | None = None  # for an export whose convolutions show it to be MLX's
    # Keys that transformers takes in any config, with the only values that this family can run.
    fixed: Mapping[str, Any] = field(default_factory=lambda: _FIXED)
    # From a config.json, the fields of `Pooling` for a classifier, without its last layer.
    classifier: Callable[[dict[str, Any]], dict[str, Any]] | None = None  # if it can pool at all

    def build(self, config: Mapping[str, Any]) -> LanguageModel:
        if POOLING in config or self.task is Task.POOL:
            raise ModelError(f"this {self.name} model only embeds, reranks or classifies")
        if not isinstance(model := self.network(config), LanguageModel):
            raise ModelError(f"a {self.name} model only transcribes audio: use jaxinfer transcribe")
        return model

    def network(self, config: Mapping[str, Any]) -> Network:
        """A model with its weights declared, from `config_type`'s fields."""
        fields = dict(config)
        reordered = set(fields.pop(REORDERED, ()))
        pooling = fields.pop(POOLING, {} if self.task is Task.POOL else None)
        model = self.model_type(self._checked(fields))
        if pooling is not None:
            model.pooler = Pooler(self._checked(pooling, Pooling), fields["hidden_size"])
        for name, module in modules(model):
            if name in reordered and isinstance(module, Linear):
                module.reorder(module.inputs[1])
        return model

    def configure(self, config_json: dict[str, Any]) -> dict[str, Any]:
        for key, value in self.fixed.items():
            if config_json.get(key) not in (None, value):
                raise ModelError(f"the {self.name} config's {key} is not supported")
        try:
            fields = self.read_config(config_json)
        except KeyError as missing:
            raise ModelError(f"the {self.name} config lacks {missing}") from None
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise ModelError(f"the {self.name} config is not valid: {error}") from None
        return msgspec.to_builtins(self._checked(fields))

    def _checked(self, config: Mapping[str, Any], kind: Any = None) -> Any:
        try:
            return msgspec.convert(config, kind or self.config_type)
        except msgspec.ValidationError as error:
            raise ModelError(f"the {self.name} config is not supported: {error}") from None
