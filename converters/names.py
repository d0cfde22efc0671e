"""What the files of a model are called."""

import re
from pathlib import Path

INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "source.spm",
    "vocab.json",
    "vocab.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
]
_NUMBERED = re.compile(r"(.*)-\d{5}(-of-)(\d{5})(\.gguf)", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """The names of all parts, from that of any one."""
    if not (match := _NUMBERED.fullmatch(name)):
        return [name]
    stem, of, count, suffix = match.groups()
    return [f"{stem}-{n:05}{of}{count}{suffix}" for n in range(1, int(count) + 1)] or [name]


def model_name(path: Path) -> str:
    return match[1] if (match := _NUMBERED.fullmatch(path.name)) else path.stem
