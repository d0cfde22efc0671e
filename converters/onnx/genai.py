"""onnxruntime-genai's genai_config.json, in our terms."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.config.schema import Beams, LengthPenalty
from jaxinfer.config.values import Count, Positive, Probability
from jaxinfer.converters.onnx.keys import (
    REQUIRED,
    Keys,
    read_keys,
    search_settings,
    session_settings,
)
from jaxinfer.converters.onnx.speech_config import SPEECH_TYPES, SpeechConfig, read_speech_config
from jaxinfer.converters.onnx.tower_config import TowerSection, read_tower_sections
from jaxinfer.errors import ModelError
from jaxinfer.models.tower import Modality

GENAI_CONFIG = "genai_config.json"

_OTHER_MODELS = ("encoder", "joiner")


@dataclass(frozen=True)
class Interface:
    """What a decoder calls its inputs and outputs. `%d` is a layer's number."""

    input_ids: str = "input_ids"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"
    logits: str = "logits"
    pasts: tuple[str, ...] = ("past_key_values.%d.key", "past_key_values.%d.value")
    presents: tuple[str, ...] = ("present.%d.key", "present.%d.value")
    states: tuple[str, ...] = ("past.%d.conv", "past.%d.recurrent")  # in place of `pasts`
    # Of the embedding model, if that is a graph apart.
    features: tuple[str, ...] = ("image_features", "audio_features")
    per_layer_inputs: str | None = None


@dataclass(frozen=True)
class GenAI:
    sizes: dict[str, Any]  # as a config.json would give them
    stages: list[tuple[str, dict[str, str]]]  # a file, and new names for its outputs
    interface: Interface
    generation: GenerationDefaults
    special_ids: dict[str, int]
    settings: dict[str, Any]  # our config keys
    towers: dict[Modality, TowerSection]
    without_effect: list[str]


def read_genai_config(path: Path, overlay: str | None) -> GenAI | SpeechConfig:
    root = read_keys(path, overlay)
    model, search = root.section("model"), root.section("search")
    if model.left.get("type") in SPEECH_TYPES:
        return read_speech_config(root, model, search)
    decoder = model.section("decoder")
    inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
    if "rnn_states" in outputs.left or model.left.get("type") == "marian-ssru":
        raise ModelError(
            f"{path} is of a Marian with a recurrent decoder (rnn_states), which is not supported: "
            "transformers has no such model to check it against"
        )
    if other := next((name for name in _OTHER_MODELS if name in model.left), None):
        raise ModelError(f"{path} has model.{other}, which is not supported")
    sizes = {
        "model_type": model.take("type", str, REQUIRED),
        "max_position_embeddings": model.take("context_length", Positive, REQUIRED),
        "vocab_size": model.take("vocab_size", Positive),
        "hidden_size": decoder.take("hidden_size", Positive),
        "num_hidden_layers": decoder.take("num_hidden_layers", Positive, REQUIRED),
        "num_attention_heads": decoder.take("num_attention_heads", Positive),
        "num_key_value_heads": decoder.take("num_key_value_heads", Positive, REQUIRED),
        "head_dim": decoder.take("head_size", Positive, REQUIRED),
    }
    for name in ("layer_types", "conv_cache_size"):
        decoder.take(name, Any)  # as its graph says
    special = {name: model.take(f"{name}_token_id", int) for name in ("bos", "pad")}
    ends = model.take("eos_token_id", int | list[int], special["pad"])
    ends = [ends] if isinstance(ends, int) else ends or []
    special["eos"] = next(iter(ends), None)

    stages, settings = _stages(decoder)
    settings |= (
        session_settings(decoder)
        | search_settings(search, "num_return_sequences")
        | _engine(root.section("engine"), sizes)
    )
    interface = _interface(inputs, outputs)
    if "embedding" in model.left:
        stage, names = _embedding(model.section("embedding"), inputs)
        stages, interface = [stage, *stages], replace(interface, **names)
    return GenAI(
        {name: size for name, size in sizes.items() if size is not None},
        stages,
        interface,
        _generation(search, ends, sizes["max_position_embeddings"]),
        {f"{name}_token": token for name, token in special.items() if token is not None},
        settings,
        read_tower_sections(model),
        root.untaken(),
    )


def _stages(decoder: Keys) -> tuple[list[Any], dict[str, Any]]:
    """Those that a prompt goes through make up the whole model. Also gives their settings."""
    stages, settings = [], dict[str, Any]()
    for _, stage in decoder.named("pipeline"):
        settings |= session_settings(stage)
        stage.take("inputs", list[str]), stage.take("outputs", list[str])  # as its graph says
        name = stage.take("filename", str, REQUIRED)
        forwarded = stage.take("output_names_forwarder", dict[str, str], {})
        if stage.take("run_on_prompt", bool, True):
            stages.append((name, forwarded))
    return stages or [(decoder.take("filename", str, REQUIRED), {})], settings


def _embedding(keys: Keys, of_decoder: Keys) -> tuple[Any, dict[str, Any]]:
    """A first stage, and what it adds to the interface."""
    inputs, outputs = keys.section("inputs"), keys.section("outputs")
    made, taken = (its.take("inputs_embeds", str, "inputs_embeds") for its in (outputs, of_decoder))
    forwarded, layered = {made: taken}, None
    if own := outputs.take("per_layer_inputs", str):
        forwarded[own] = layered = of_decoder.take("per_layer_inputs", str, REQUIRED)
    names = {
        "input_ids": inputs.take("input_ids", str, "input_ids"),
        "features": tuple(inputs.take(name, str, name) for name in Interface.features),
        "per_layer_inputs": layered,
    }
    return (keys.take("filename", str, REQUIRED), forwarded), names


def _interface(inputs: Keys, outputs: Keys) -> Interface:
    def caches(keys: Keys, kind: str, defaults: tuple[str, ...]) -> tuple[str, ...]:
        if combined := keys.take(f"{kind}_names", str):
            return (combined,)
        halves = zip(("key", "value"), defaults, strict=True)
        return tuple(keys.take(f"{kind}_{half}_names", str, name) for half, name in halves)

    kinds = dict(zip(("conv", "recurrent"), Interface.states, strict=True))
    for kind in kinds:
        outputs.take(f"present_{kind}_names", str)  # states are ours to keep
    return Interface(
        inputs.take("input_ids", str, Interface.input_ids),
        inputs.take("attention_mask", str, Interface.attention_mask),
        inputs.take("position_ids", str, Interface.position_ids),
        outputs.take("logits", str, Interface.logits),
        caches(inputs, "past", Interface.pasts),
        caches(outputs, "present", Interface.presents),
        tuple(inputs.take(f"past_{kind}_names", str, name) for kind, name in kinds.items()),
    )


def _generation(search: Keys, ends: list[int], context: int) -> GenerationDefaults:
    top_k, top_p = search.take("top_k", Count, 50), search.take("top_p", Probability) or 1.0
    temperature = search.take("temperature", Annotated[float, msgspec.Meta(ge=0)], 1.0)
    samples = search.take("do_sample", bool, False)
    if (max_length := search.take("max_length", Count, 0)) > context:
        raise ModelError(
            f"{search.path}: search.max_length exceeds model.context_length, {context}"
        )
    return GenerationDefaults(
        tuple(dict.fromkeys(ends)),
        temperature if samples else None,
        top_k,
        top_p,
        sampling_temperature=temperature,
        num_beams=search.take("num_beams", Beams, 1),
        length_penalty=search.take("length_penalty", LengthPenalty, 1.0),
        early_stopping=search.take("early_stopping", bool),
        repetition_penalty=search.take("repetition_penalty", Annotated[float, msgspec.Meta(gt=0)]),
        no_repeat_ngram_size=search.take("no_repeat_ngram_size", Count) or None,
        min_length=search.take("min_length", Count) or None,
        max_length=max_length if 0 < max_length < context else None,
    )


def _engine(engine: Keys, sizes: dict[str, Any]) -> dict[str, Any]:
    if "dynamic_batching" not in engine.left:
        if "static_batching" not in engine.left:
            return {}
        size = engine.section("static_batching").take("max_batch_size", Positive, 4)
        return {"engine.max_concurrency": size, "engine.batching": "static"}
    dynamic = engine.section("dynamic_batching")
    settings = {"engine.max_concurrency": dynamic.take("max_batch_size", Positive, 16)}
    if blocks := dynamic.take("num_blocks", Positive):
        values = 2 * sizes["num_hidden_layers"] * sizes["num_key_value_heads"] * sizes["head_dim"]
        tokens = blocks * dynamic.take("block_size", Positive, 256)
        settings["engine.context_capacity"] = 2 * values * tokens  # in 16 bits
    elif share := dynamic.take("gpu_utilization_factor", Probability):
        settings["engine.memory_share"] = share
    return settings
