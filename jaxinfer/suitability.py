"""Refusing the settings that a kind of model would ignore."""

import re

from jaxinfer.config import Settings
from jaxinfer.config.keys import changed
from jaxinfer.errors import ConfigError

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
