"""The tokenizer, chat template and generation defaults that transformers saves beside weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from jaxinfer.checkpoint import GenerationDefaults
from jaxinfer.converters.files import read_json, read_text
from jaxinfer.converters.generation_config import read_generation
from jaxinfer.converters.sentencepiece_model import read_marian, read_sentencepiece
from jaxinfer.errors import ModelError
from jaxinfer.models import FAMILIES


@dataclass(frozen=True)
class TextAssets:
    generation: GenerationDefaults
    tokenizer_json: str | None = None
    chat_template: str | None = None
    bos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    closing_token_id: int | None = None


def read_text_files(folder: Path, config_json: dict[str, Any]) -> TextAssets:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    settings |= read_json(folder / "tokenizer_config.json", optional=True)
    if (tokenizer := _tokenizer(folder, settings)) is None:
        return TextAssets(read_generation(folder, config_json, []))
    special = {
        key: text
        for key, value in settings.items()
        if key.endswith("_token")
        and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
    }
    eos = tokenizer.token_to_id(special.get("eos_token", ""))
    bos, closing = _framing_tokens(tokenizer)
    return TextAssets(
        read_generation(folder, config_json, [] if eos is None else [eos]),
        tokenizer.to_str(),
        _chat_template(folder, settings),
        bos,
        special,
        closing,
    )


def with_audio_files(folder: Path, config_json: dict[str, Any]) -> dict[str, Any]:
    """As the family takes it, if that is one that `hears`."""
    family = FAMILIES.get(str(config_json.get("model_type")))
    if not (family and family.hears):
        return config_json
    generation, older, newer = (
        read_json(folder / f"{name}_config.json", optional=True)
        for name in ("generation", "preprocessor", "processor")
    )
    return config_json | {"generation": generation, "processor": older | newer}


def _tokenizer(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer | None:
    if (path := folder / "tokenizer.json").exists():
        text = read_text(path)
        try:
            return tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises no narrower type
            raise ModelError(f"{path} is not valid: {error}") from None
    if (path := folder / "source.spm").exists():
        return read_marian(path, settings)
    path = folder / "tokenizer.model"
    return read_sentencepiece(path, settings) if path.exists() else None


def _framing_tokens(tokenizer: tokenizers.Tokenizer) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a text, if any."""
    tokenizer.no_padding()
    plain, full = (tokenizer.encode("a", add_special_tokens=add).ids for add in (False, True))
    return full[0] if full[:1] != plain[:1] else None, full[-1] if full[-1:] != plain[-1:] else None


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    processors = read_json(folder / "chat_template.json", optional=True)
    template = processors.get("chat_template") or settings.get("chat_template")
    if isinstance(template, list):  # several, by name
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None
