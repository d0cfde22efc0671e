"""The tokenizer, chat template and generation defaults that transformers saves beside weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from jaxinfer.checkpoint.bundle import GenerationDefaults
from jaxinfer.converters.chat_templates import read_chat_template
from jaxinfer.converters.files import read_json
from jaxinfer.converters.generation_config import read_generation
from jaxinfer.converters.tokenizer_files import read_tokenizer
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.models.registry import FAMILIES


@dataclass(frozen=True)
class TextAssets:
    generation: GenerationDefaults
    tokenizer_json: str | None = None
    chat_template: str | None = None
    bos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    closing_token_id: int | None = None


def read_text_files(folder: Path, config_json: dict[str, Any]) -> TextAssets:
    settings = TokenizerSettings(folder)
    if (found := read_tokenizer(settings, config_json)) is None:
        return TextAssets(read_generation(folder, config_json, []))
    tokenizer, special = found
    eos = tokenizer.token_to_id(special.get("eos_token", ""))
    bos, closing = _framing_tokens(tokenizer)
    return TextAssets(
        read_generation(folder, config_json, [] if eos is None else [eos]),
        tokenizer.to_str(),
        read_chat_template(folder, settings.values),
        bos,
        special,
        closing,
    )


def with_audio_files(folder: Path, config_json: dict[str, Any]) -> dict[str, Any]:
    """As the family takes it, if that is for speech."""
    family = FAMILIES.get(str(config_json.get("model_type")))
    if not (family and family.task.is_speech):
        return config_json
    generation, older, newer = (
        read_json(folder / f"{name}_config.json", optional=True)
        for name in ("generation", "preprocessor", "processor")
    )
    return config_json | {"generation": generation, "processor": older | newer}


def _framing_tokens(tokenizer: tokenizers.Tokenizer) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a text, if any."""
    tokenizer.no_padding()
    plain, full = (tokenizer.encode("a", add_special_tokens=add).ids for add in (False, True))
    return full[0] if full[:1] != plain[:1] else None, full[-1] if full[-1:] != plain[-1:] else None
