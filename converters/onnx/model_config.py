"""A family's config from a traced graph, as a genai_config.json gives only some sizes."""

from typing import Any

from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.rope import rope_fields
from jaxinfer.converters.onnx.trace import Mixer, Trace
from jaxinfer.models.family import Family


def configure(config_json: dict[str, Any], trace: Trace) -> tuple[Family, dict[str, Any]]:
    family, config = family_and_config(_stated(config_json, trace))
    if len(config.get("windows", ())) == len(trace.mixers) > 0:
        config["windows"] = [mixer.window for mixer in trace.mixers]
    rotating = [mixer for mixer in trace.mixers if mixer.rotation]
    if "window_rope" in config:
        config |= _rope([mixer for mixer in rotating if not mixer.window])
        if near := _rope([mixer for mixer in rotating if mixer.window]):
            config["window_rope"] = near["rope"]
    elif "rope" in config:
        config |= _rope(rotating)
    return family, config


def _rope(mixers: list[Mixer]) -> dict[str, Any]:
    return rope_fields({mixer.rotation for mixer in mixers if mixer.rotation}) if mixers else {}


def _stated(config_json: dict[str, Any], trace: Trace) -> dict[str, Any]:
    """As a config.json would have it."""
    table, (*layers, head) = trace.tables[0], trace.products
    vocabulary, hidden = table.weight.shape
    inner = layers[-1].weight.shape[1]
    shown = {"vocab_size": vocabulary, "hidden_size": hidden}
    shown |= {"intermediate_size": inner, "n_inner": inner}
    if "num_key_value_heads" in config_json and "n_head" not in config_json:
        shown["num_attention_heads"] = config_json["num_key_value_heads"]
    nested = config_json.get("text_config")
    stated: dict[str, Any] = shown | config_json | (nested if isinstance(nested, dict) else {})
    stated |= trace.shown | {"text_config": None}
    is_tied = head.identity == table.identity
    stated |= {"tie_word_embeddings": is_tied, "tie_embedding": is_tied}
    stated |= {"block_ff_dim": inner, "block_auto_adjust_ff_dim": False}
    if trace.epsilons:
        names = ["rms_norm_eps", "norm_eps", "layer_norm_epsilon"]
        stated |= dict.fromkeys(names, trace.epsilons[0])

    kinds = [mixer.kind for mixer in trace.mixers]
    if set(kinds) - {"full_attention"}:
        stated["layer_types"] = kinds
    if scales := [mixer.scale for mixer in trace.mixers if mixer.scale]:
        stated["query_pre_attn_scalar"] = scales[0] ** -2
    stated.setdefault("conv_bias" if "conv" in kinds else "attention_bias", bool(layers[0].bias))
    stated.setdefault("mlp_bias", bool(layers[-1].bias))
    return stated
