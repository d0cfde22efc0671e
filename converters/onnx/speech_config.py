"""The genai_config.json of a speech model, in our terms."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from jaxinfer.config.speech_options import RATE
from jaxinfer.config.values import Count, Positive, Probability
from jaxinfer.converters.generation_config import without_nulls
from jaxinfer.converters.onnx.keys import REQUIRED, Keys, search_settings, session_settings
from jaxinfer.errors import ModelError

SPEECH_TYPES = ("whisper", "nemotron_speech", "parakeet_tdt")

_Layers = Annotated[int, Meta(ge=1, le=1024)]
_FEATURES = {
    "n_fft": ("fft_size", int),
    "win_length": ("win_length", int),
    "hop_length": ("hop_length", Positive),
    "log_eps": ("log_eps", float),
}
# Graphs have these to hand lengths and states from one run to the next. Those are ours to keep.
_CARRIED = """
    input_lengths output_lengths targets targets_length outputs_length lstm_hidden_state
    lstm_cell_state cache_last_channel cache_last_time cache_last_channel_len
    cache_last_channel_next cache_last_time_next cache_last_channel_len_next input_ids
    past_key_names past_value_names present_key_names present_value_names
"""


@dataclass
class SpeechConfig:
    sizes: dict[str, Any]  # as a config.json would give them
    stages: list[tuple[str, dict[str, str]]]  # a file, and the later inputs that its outputs are
    mel: str  # an input
    outputs: list[str]  # in the order in which the family makes the modules that lead to them
    settings: dict[str, Any]  # our config keys
    language: str | None = None  # the input that a multilingual transducer has
    detector: str | None = None  # a file
    sampling: dict[str, Any] = field(default_factory=dict)  # of its `GenerationDefaults`
    without_effect: list[str] = field(default_factory=list)


class _Part:
    """The keys of one graph."""

    def __init__(self, model: Keys, name: str) -> None:
        self.keys = keys = model.section(name)
        self.file = keys.take("filename", str) or f"{name}.onnx"
        self.inputs, self.outputs = keys.section("inputs"), keys.section("outputs")
        self.settings = session_settings(keys)
        for carried in _CARRIED.split():
            self.inputs.take(carried, str), self.outputs.take(carried, str)


def read_speech_config(root: Keys, model: Keys, search: Keys) -> SpeechConfig:
    if "filename" in model.section("speech").left:
        raise ModelError(f"{root.path} has model.speech, which is not supported")
    if (rate := model.take("sample_rate", int, RATE)) != RATE:
        raise ModelError(f"{root.path}: model.sample_rate is {rate}, and must be {RATE}")
    kind, encoder, decoder = (
        model.take("type", str),
        *(_Part(model, f"{x}coder") for x in ("en", "de")),
    )
    if kind == "whisper":
        speech = _whisper(model, search, encoder, decoder)
    else:
        speech = _transducer(model, encoder, decoder, _Part(model, "joiner"))
        (_streaming if kind == "nemotron_speech" else _windowed)(speech, model, search)
    speech.sizes["model_type"] = kind
    speech.settings |= decoder.settings | encoder.settings

    vad = model.section("vad")
    speech.detector = vad.take("filename", str) or None
    kinds = {"threshold": Probability, "silence_duration_ms": Count, "prefix_padding_ms": Count}
    speech.settings |= without_nulls(
        {f"speech.vad.{n}": vad.take(n, kind) for n, kind in kinds.items()}
    )
    if speech.detector and kind == "nemotron_speech":  # no other runs it unasked
        speech.settings["speech.vad.enabled"] = True
    speech.without_effect = root.untaken()
    return speech


def _whisper(model: Keys, search: Keys, encoder: _Part, decoder: _Part) -> SpeechConfig:
    hidden = decoder.keys.take("hidden_size", Positive, REQUIRED)
    context = model.take("context_length", Positive, REQUIRED)
    sizes = {"d_model": hidden, "max_target_positions": context}
    sizes["vocab_size"] = model.take("vocab_size", Positive, REQUIRED)
    for name, keys in [("encoder", encoder.keys), ("decoder", decoder.keys)]:
        heads = keys.take("num_attention_heads", Positive, REQUIRED)
        sizes[f"{name}_attention_heads"] = heads
        sizes[f"{name}_layers"] = keys.take("num_hidden_layers", _Layers, REQUIRED)
        keys.expect(hidden_size=hidden, head_size=hidden // heads, num_key_value_heads=heads)

    crossing = {}
    for half in ("key", "value"):
        made = encoder.outputs.take(f"cross_present_{half}_names", str, f"present_{half}_cross_%d")
        taken = decoder.inputs.take(f"cross_past_{half}_names", str, REQUIRED)
        for layer in map(str, range(sizes["decoder_layers"])):
            crossing[made.replace("%d", layer)] = taken.replace("%d", layer)
    encoded = encoder.outputs.take("encoder_hidden_states", str, "encoder_hidden_states")
    search.expect(max_length=context, min_length=0)
    settings, sampling = _decoding(search)
    return SpeechConfig(
        sizes,
        [(encoder.file, crossing), (decoder.file, {})],
        encoder.inputs.take("audio_features", str, "audio_features"),
        [encoded, decoder.outputs.take("logits", str, "logits")],
        settings,
        sampling=sampling,
    )


def _decoding(search: Keys) -> tuple[dict[str, Any], dict[str, Any]]:
    """Whisper's, which gives one transcript: our config keys, and what a request samples with."""
    search.expect(num_return_sequences=1, repetition_penalty=1, no_repeat_ngram_size=0)
    settings = search_settings(search, "num_beams", "length_penalty", "early_stopping")
    temperature = search.take("temperature", Annotated[float, Meta(ge=0)], 1.0)
    filters = {
        "top_k": search.take("top_k", Count, 50),
        "top_p": search.take("top_p", Probability) or 1.0,
    }
    if filters["top_k"] == 1:  # the builder's word for greedy, which a temperature overrules
        filters = {}
    samples = search.take("do_sample", bool) and filters
    sampling = {"temperature": temperature, **filters} if samples else {}
    sampling["repetition_penalty"] = search.take("repetition_penalty", float)
    sampling["no_repeat_ngram_size"] = search.take("no_repeat_ngram_size", Count)
    settings |= without_nulls({f"generation.sampling.{n}": value for n, value in sampling.items()})
    return settings, {"sampling_temperature": temperature, **filters}


def _transducer(model: Keys, encoder: _Part, decoder: _Part, joiner: _Part) -> SpeechConfig:
    features = {ours: model.take(name, kind, REQUIRED) for ours, (name, kind) in _FEATURES.items()}
    sizes = {
        "vocab_size": model.take("vocab_size", Positive, REQUIRED),
        "blank_token_id": (blank := model.take("blank_id", Count, REQUIRED)),
        "max_symbols_per_step": model.take("max_symbols_per_step", int, REQUIRED),
        "decoder_hidden_size": decoder.keys.take("hidden_size", Positive, REQUIRED),
        "num_decoder_layers": decoder.keys.take("num_hidden_layers", _Layers, REQUIRED),
        "encoder_config": {
            "hidden_size": encoder.keys.take("hidden_size", Positive, REQUIRED),
            "num_hidden_layers": encoder.keys.take("num_hidden_layers", _Layers, REQUIRED),
            "num_mel_bins": model.take("num_mels", Positive, REQUIRED),
            "subsampling_factor": model.take("subsampling_factor", Positive, REQUIRED),
        },
        "processor": features | {"preemphasis": model.take("preemph", float, 0.0)},
    }
    model.expect(decoder_start_token_id=blank, eos_token_id=[blank])
    frames = encoder.outputs.take("encoder_outputs", str, "encoder_outputs")
    prediction = decoder.outputs.take("outputs", str, REQUIRED)
    return SpeechConfig(
        sizes,
        [
            (encoder.file, {frames: joiner.inputs.take("encoder_outputs", str, "encoder_outputs")}),
            (
                decoder.file,
                {prediction: joiner.inputs.take("decoder_outputs", str, "decoder_outputs")},
            ),
            (joiner.file, {}),
        ],
        encoder.inputs.take("audio_features", str, "audio_features"),
        [joiner.outputs.take("logits", str, "outputs")],
        joiner.settings,
        encoder.inputs.take("lang_id", str, "lang_id"),
    )


def _streaming(speech: SpeechConfig, model: Keys, search: Keys) -> None:
    encoder = speech.sizes["encoder_config"]
    frame = encoder["subsampling_factor"] * speech.sizes["processor"]["hop_length"]
    frames, rest = divmod(model.take("chunk_samples", Positive, REQUIRED), frame)
    if rest:
        raise ModelError(f"{model.path}: model.chunk_samples must be a multiple of {frame}")
    encoder["default_num_lookahead_tokens"] = frames - 1
    encoder["sliding_window"] = model.take("left_context", Count, REQUIRED) + 1
    encoder["conv_kernel_size"] = model.take("conv_context", Count, REQUIRED) + 1
    model.expect(pre_encode_cache_size=encoder["subsampling_factor"] + 1)
    if penalty := search.take("blank_penalty", float):
        speech.settings["speech.blank_penalty"] = penalty


def _windowed(speech: SpeechConfig, model: Keys, search: Keys) -> None:
    durations = Annotated[list[int], Meta(min_length=1)]
    speech.sizes["durations"] = model.take("tdt_durations", durations, REQUIRED)
    speech.sizes["processor"] |= without_nulls({"norm_eps": model.take("norm_eps", float) or None})
    for name, default in [("chunk", REQUIRED), ("left_context", 0), ("right_context", 0)]:
        samples = model.take(f"{name}_samples", Count, default)
        speech.settings[f"speech.{name}"] = f"{samples * 1000 // RATE}ms"
    search.expect(blank_penalty=0, min_length=0)
