"""Parakeet and Nemotron's streaming models: a conformer, and a CTC head or a transducer."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import ACTIVATIONS, Embedding, Linear
from jaxinfer.layers.forward_context import LayerContext
from jaxinfer.layers.lstm import LSTM
from jaxinfer.layers.sharding import Replicated
from jaxinfer.models.conformer import Conformer, ConformerConfig, Frames
from jaxinfer.models.decoder import Size
from jaxinfer.models.encoder_decoder import Activation
from jaxinfer.models.family import Family, Network
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task

Samples = Annotated[int, Meta(ge=2, le=8192)]
Index = Annotated[int, Meta(ge=0, le=2**24)]


class Features(Struct, frozen=True, forbid_unknown_fields=True):
    """Of log-mel frames of 16 kHz audio."""

    n_fft: Samples = 512
    win_length: Samples = 400
    hop_length: Samples = 160
    preemphasis: float = 0.97
    log_eps: Annotated[float, Meta(gt=0)] = 2**-24
    norm_eps: Annotated[float, Meta(gt=0)] = 1e-5

    def __post_init__(self) -> None:
        if self.win_length > self.n_fft:
            raise ValueError("win_length exceeds n_fft")


class PredictorConfig(Struct, frozen=True, forbid_unknown_fields=True):
    hidden_size: Size
    layers: Annotated[int, Meta(ge=1, le=16)]
    activation: Activation = "relu"
    max_symbols_per_step: Annotated[int, Meta(ge=1, le=100)] = 10
    durations: tuple[Frames, ...] = ()  # with TDT, the frames that a token may take


class PromptConfig(Struct, frozen=True, forbid_unknown_fields=True):
    count: Size
    intermediate_size: Size
    default: Index
    languages: dict[str, Index] = {}

    def __post_init__(self) -> None:
        if max([self.default, *self.languages.values()]) >= self.count:
            raise ValueError("a language's id is not below num_prompts")


class ParakeetConfig(ConformerConfig, frozen=True, kw_only=True):
    vocab_size: Size
    blank: Index
    features: Features = Features()
    predictor: PredictorConfig | None = None  # without one, it is decoded by CTC
    prompt: PromptConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blank >= self.vocab_size:
            raise ValueError("the blank is not in the vocabulary")


class PromptProjector(Replicated):
    """Tells each frame its language."""

    def __init__(self, c: ParakeetConfig, prompt: PromptConfig) -> None:
        self.count, inner = prompt.count, ("mlp", prompt.intermediate_size)
        self.linear_1 = Linear(("hidden", c.hidden_size + prompt.count), inner, bias=True)
        self.linear_2 = Linear(inner, c.hidden, bias=True)

    def __call__(self, x: Array, languages: Array, step: LayerContext) -> Array:
        told = jnp.hstack(
            [x, jax.nn.one_hot(languages.repeat(len(x) // len(languages)), self.count)]
        )
        return self.linear_2(jax.nn.relu(self.linear_1(told, step)), step)


class Predictor(Replicated):
    """What the tokens so far say of the next, and its join with a frame."""

    def __init__(self, c: ParakeetConfig, own: PredictorConfig) -> None:
        self.config, hidden = own, ("hidden", own.hidden_size)
        self.embedding = Embedding(hidden, ("vocabulary", c.vocab_size))
        self.lstm = nnx.List([LSTM(own.hidden_size) for _ in range(own.layers)])
        self.decoder_projector = Linear(hidden, hidden, bias=True)
        self.head = Linear(hidden, ("vocabulary", c.vocab_size + len(own.durations)), bias=True)

    def __call__(self, tokens: Array, states: Array, step: LayerContext) -> tuple[Array, Array]:
        """Of a token for each row, whose states are [rows, layers, 2, hidden]."""
        x, following = self.embedding.lookup(tokens, step), []
        for index, layer in enumerate(self.lstm):
            following.append(layer(x, states[:, index], step))
            x = following[-1][:, 0]
        return self.decoder_projector(x, step), jnp.stack(following, 1)

    def join(self, frames: Array, predictions: Array, step: LayerContext) -> Array:
        """Each row's logits of the tokens, and then of any durations."""
        return self.head(ACTIVATIONS[self.config.activation](frames + predictions), step)


class Parakeet(Network, Replicated):
    def __init__(self, c: ParakeetConfig) -> None:
        self.config, self.encoder = c, Conformer(c)
        self.prompt_projector = PromptProjector(c, c.prompt) if c.prompt else None
        out = ("hidden", c.predictor.hidden_size) if c.predictor else ("vocabulary", c.vocab_size)
        self.encoder_projector = Linear(c.hidden, out, bias=True)
        self.decoder = Predictor(c, c.predictor) if c.predictor else None

    def project(self, encoded: Array, languages: Array, step: LayerContext) -> Array:
        """Frames as the predictor joins them, or CTC's logits."""
        if self.prompt_projector:
            encoded = self.prompt_projector(encoded, languages, step)
        return self.encoder_projector(encoded, step)


def _encoder(config: dict[str, Any]) -> dict[str, Any]:
    given, processor = config.get("encoder_config") or {}, config.get("processor", {})
    extractor = processor.get("feature_extractor") or processor.get("audio_processor") or processor
    fixed = {"hidden_act": "silu", "subsampler_hidden_act": "relu", "sampling_rate": 16_000}
    fixed |= {"subsampling_conv_kernel_size": 3, "subsampling_conv_stride": 2}
    fixed["mel_filters_dtype"] = "float32"
    for name, value in fixed.items():
        if (given | extractor).get(name, value) != value:
            raise ValueError(f"{name} must be {value!r}")
    features = {
        name: extractor[name] or 0 for name in Features.__struct_fields__ & extractor.keys()
    }
    sizes = {name: given[name] for name in ConformerConfig.__struct_fields__ & given.keys()}
    return sizes | {"vocab_size": config["vocab_size"], "features": features}


def read_ctc(config: dict[str, Any]) -> dict[str, Any]:
    return _encoder(config) | {"blank": config.get("pad_token_id", 1024)}


def read_transducer(config: dict[str, Any], durations: Any = ()) -> dict[str, Any]:
    predictor = {
        "hidden_size": config.get("decoder_hidden_size", 640),
        "layers": config.get("num_decoder_layers", 2),
        "activation": config.get("hidden_act", "relu"),
        "max_symbols_per_step": config.get("max_symbols_per_step", 10),
        "durations": config.get("durations", durations) if durations else (),
    }
    return _encoder(config) | {"blank": config["blank_token_id"], "predictor": predictor}


def read_streaming(config: dict[str, Any]) -> dict[str, Any]:
    given, processor = config.get("encoder_config") or {}, config.get("processor", {})
    if (lookahead := processor.get("default_num_lookahead_tokens")) is None:
        usual = [given.get("default_num_lookahead_tokens", 13)]
        lookahead = (processor.get("supported_num_lookahead_tokens") or usual)[0]
    context = {"left_context": given.get("sliding_window", 71) - 1, "lookahead": lookahead}
    return read_transducer(config) | context


def read_prompted(config: dict[str, Any]) -> dict[str, Any]:
    prompt = {
        "count": config.get("num_prompts", 128),
        "intermediate_size": config.get("prompt_intermediate_size", 2048),
        "default": config.get("default_prompt_id", 101),
        "languages": config.get("processor", {}).get("prompt_dictionary") or {},
    }
    return read_streaming(config) | {"prompt": prompt}


STREAMING_NAMES = Names(
    {
        f"encoder.layers.{{}}.feed_forward{n}.{ours}": f"encoder.layers.{{}}.feed_forward{n}.{name}"
        for n in "12"
        for ours, name in [("up_proj", "linear1"), ("down_proj", "linear2")]
    }
    | {
        f"decoder.lstm.{{}}.{side}.{leaf}": f"decoder.lstm.{leaf}_{side}_l{{}}"
        for side in ("ih", "hh")
        for leaf in ("weight", "bias")
    }
    | {"decoder.head": "joint.head"},
    unused=r"num_batches_tracked$",
)
_LEVELS = "encoder.subsampling.layers"  # which Parakeet has as one list, with the activations
NAMES = STREAMING_NAMES.extended(
    {"encoder.subsampling.conv_in": f"{_LEVELS}.0"}
    | {f"{_LEVELS}.{n}.depthwise_conv": f"{_LEVELS}.{3 * n + 2}" for n in range(3)}
    | {f"{_LEVELS}.{n}.pointwise_conv": f"{_LEVELS}.{3 * n + 3}" for n in range(3)}
)


def _family(name: str, read_config: Callable[[dict[str, Any]], Any], names: Names) -> Family:
    return Family(name, ParakeetConfig, Parakeet, read_config, names, task=Task.SPEECH_TRANSDUCE)


CTC = _family("parakeet_ctc", read_ctc, NAMES.extended({"encoder_projector": "ctc_head"}))
RNNT = _family("parakeet_rnnt", read_transducer, NAMES)
TDT = _family("parakeet_tdt", partial(read_transducer, durations=(0, 1, 2, 3, 4)), NAMES)
STREAMING = _family("nemotron_asr_streaming", read_streaming, STREAMING_NAMES)
MULTILINGUAL = _family("nemotron3_5_asr", read_prompted, STREAMING_NAMES)
