"""Downloads from the Hugging Face Hub, into the hub library's own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from jaxinfer.errors import ModelError

_SAFETENSORS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def fetch_model(name: str) -> Path:
    """The file of `owner/model:file`, or a folder with the safetensors model of `owner/model`."""
    repository, _, file = name.partition(":")
    if file:
        return fetch_file(repository, file)
    with _explained(name):
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_SAFETENSORS_FILES))


def fetch_file(repository: str, file: str) -> Path:
    with _explained(f"{repository}:{file}"):
        return Path(huggingface_hub.hf_hub_download(repository, file))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # those of the hub library, its HTTP client and the file system
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{name} is not a local path, and the Hugging Face Hub did not provide it: {reason}"
        ) from None
