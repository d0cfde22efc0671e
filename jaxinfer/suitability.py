"""Refusing a model that is not the expected one, and settings that its kind would ignore."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from jaxinfer.checkpoint import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.keys import changed
from jaxinfer.config.schema import Expect
from jaxinfer.errors import ConfigError, ModelError

_NO_SPEECH = r"speech\..*"
_NO_SOURCE = r"adapters|engine\.max_adapter.*|speculative\.model|distributed\.parallel\.(pp|adp)"
_NO_TEXT = (
    r"model\.(chat_template|add_bos|reasoning_tags)"
    r"|generation\.(ignore_eos|stop_tokens|.*thinking.*|search\.num_return_sequences)"
)
_IGNORED = {
    "text": _NO_SPEECH,
    "encoder-decoder": rf"{_NO_SPEECH}|{_NO_SOURCE}|model\.chat_template",
    "Whisper": rf"{_NO_SOURCE}|{_NO_TEXT}|speech\.(max_symbols_per_step|chunk|.*_context)",
    "CTC or transducer": (
        r"model\.(vision|audio|chat_template|add_bos|reasoning_tags)|adapters"
        r"|(context_cache|speculative|distributed|observability)\..*"
        r"|generation\.(?!sampling\.seed).*"
        r"|engine\.(max_context|kv_dtype|context_capacity|host_experts|batching|max_adapter.*)"
    ),
}


def check_suits(settings: Settings, kind: str, name: str) -> None:
    if key := next((key for key in changed(settings) if re.fullmatch(_IGNORED[kind], key)), None):
        raise ConfigError(f"{key} is set, but {kind} models such as {name} do without it")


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
        "rope_freq_base": config.get("rope", {}).get("rope_theta"),
        "vocab_size": config["vocab_size"],
        "trained_context_length": config.get("max_position_embeddings"),
    }


def check_shape(bundle: Bundle, expected: Expect, card: Path | None) -> None:
    wanted = {name: value for name, value in asdict(expected).items() if value is not None}
    actual = shape_of(bundle) if wanted else {}
    if differences := [f"{n} is {actual[n]}, not {v}" for n, v in wanted.items() if actual[n] != v]:
        raise ModelError(
            f"{bundle.info.name} is not the model that {card or 'model.expect'} describes: "
            + "; ".join(differences)
        )
