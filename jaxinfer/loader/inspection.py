"""What a source holds and whether it will run, found without loading or downloading its weights."""

import math
from typing import Any

import msgspec

from jaxinfer.checkpoint.bundle import Bundle, shape_of
from jaxinfer.config import Settings
from jaxinfer.converters.contents import Entry, read_contents
from jaxinfer.converters.conversion import locate, read_model
from jaxinfer.converters.previews import previewing
from jaxinfer.errors import Error
from jaxinfer.loader.models import model_type


def inspect_model(settings: Settings) -> tuple[dict[str, Any], list[Entry]]:
    """Facts by name, and the source's tensors."""
    with previewing() as preview:
        facts: dict[str, Any] = {"source": settings.model.path}
        entries: list[Entry] = []
        if not settings.model.random_weights:
            contents = read_contents(locate(settings.model.path), settings.model.overlay)
            entries = contents.tensors
            facts |= {"format": contents.kind, "architecture": contents.architecture}
        facts |= _verdict(settings)
        return facts | {"verdict": preview.named(facts["verdict"])}, entries


def _verdict(settings: Settings) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    try:
        bundle = read_model(settings.model)
        facts |= _described(bundle)
        return facts | {"runs": True, "verdict": model_type(bundle).describe(settings, bundle)}
    except Error as error:
        return facts | {"runs": False, "verdict": str(error)}


def _described(bundle: Bundle) -> dict[str, Any]:
    return shape_of(bundle) | {
        "parameters": sum(math.prod(tensor.shape) for tensor in bundle.tensors.values()),
        "tokenizer": bundle.tokenizer_json is not None,
        "chat_template": bundle.chat_template is not None,
        "bos_token_id": bundle.info.bos_token_id,
        **msgspec.to_builtins(bundle.info.generation),
        **bundle.info.settings,
    }
