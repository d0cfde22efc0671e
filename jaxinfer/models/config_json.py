"""The parts of a config.json that decoders share, in its old and new layouts."""

from collections.abc import Container
from typing import Any

_MAX_LAYERS = 1024


def decoder_fields(
    config: dict[str, Any], *, trained_context: int, partial_rotary: bool = False
) -> dict[str, Any]:
    """The fields of `DecoderConfig` for plain attention. Defaults are those of transformers."""
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"hidden_act {activation!r} is not supported")
    if not 1 <= config["num_hidden_layers"] <= _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be between 1 and {_MAX_LAYERS}")
    heads = config["num_attention_heads"]
    context = config.get("max_position_embeddings", trained_context)
    rope = rope_parameters(config, context)
    original = rope["original_max_position_embeddings"]
    if rope["rope_type"] in ("yarn", "longrope"):
        rope.setdefault("factor", context / original)
    if rope["rope_type"] == "yarn":  # Qwen's instructions add the factor and leave the length
        context = max(context, int(original * rope["factor"]))
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if rope["rope_type"] == "proportional":  # which spans a whole head, and leaves some of it still
        rope["partial_rotary_factor"], share = share, 1
    if share != 1 and not partial_rotary:
        raise ValueError("partial_rotary_factor is not supported")
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": head_dim,
        "rotary_dim": None if share == 1 else int(head_dim * share + 1e-6),
        "windows": [None] * config["num_hidden_layers"],
        "max_position_embeddings": context,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }


def rope_parameters(config: dict[str, Any], context: int) -> dict[str, Any]:
    """transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if original := config.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = original
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta") or 10_000.0,
        "original_max_position_embeddings": context,
    } | {key: value for key, value in given.items() if value is not None}


def two_ropes(
    config: dict[str, Any], far_theta: float, near_theta: float, *, trained_context: int
) -> dict[str, Any]:
    """The fields of `TwoRopesConfig`. An old layout's scaling is only for full attention."""
    ropes = config.get("rope_parameters") or {}
    far: dict[str, Any] = dict.fromkeys(["rope_parameters", "original_max_position_embeddings"])
    far["rope_scaling"] = (ropes.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    fields = decoder_fields(
        config | far | {"rope_theta": far_theta}, trained_context=trained_context
    )
    near = {"rope_theta": near_theta, "rope_scaling": ropes.get("sliding_attention")}
    return fields | {"window_rope": rope_parameters(near, fields["max_position_embeddings"])}


def attention_biases(config: dict[str, Any], default: bool = False) -> dict[str, Any]:
    return dict.fromkeys(["qkv_bias", "output_bias"], config.get("attention_bias", default))


def require(config: dict[str, Any], **fixed: Any) -> None:
    """Keys that may have no other value."""
    for key, value in fixed.items():
        if config.get(key) not in (None, value):
            raise ValueError(f"{key} must be {value!r}")


def sliding_windows(config: dict[str, Any]) -> list[int | None]:
    """Each layer's window, by Qwen's rules: `sliding_window` counts only when switched on."""
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return layer_windows(config, window, first=config.get("max_window_layers", 28))


def layer_windows(
    config: dict[str, Any], window: int | None, first: int = 0, every: int = _MAX_LAYERS + 1
) -> list[int | None]:
    """`window` for the layers that `layer_types` marks. Without that, it is for those from `first`
    on, but not for the last of `every` so many."""
    layers = config["num_hidden_layers"]
    if not (kinds := config.get("layer_types")):
        return [window if i >= first and (i + 1) % every else None for i in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ValueError("layer_types must give full or sliding attention for each layer")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def attending_layers(config: dict[str, Any], other: str, default: Container[int]) -> list[bool]:
    """Of a hybrid, whose `layer_types` are full attention or `other`."""
    if not (kinds := config.get("layer_types")):
        return [layer in default for layer in range(config["num_hidden_layers"])]
    if unknown := set(kinds) - {"full_attention", other}:
        raise ValueError(f"the layer type {unknown.pop()!r} is not supported")
    return [kind != other for kind in kinds]
