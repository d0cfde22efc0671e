"""A transformers folder as a bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.checkpoint import Bundle, ModelInfo
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import declared_shapes, family_and_config, match_tensors
from jaxinfer.converters.safetensors.shards import list_tensors
from jaxinfer.converters.safetensors.weights import assemble
from jaxinfer.converters.text_files import read_text_files
from jaxinfer.errors import ModelError
from jaxinfer.quant import Tensor


def read_safetensors(folder: Path) -> Bundle:
    files = list_tensors(folder)
    config_json = read_json(folder / "config.json")
    _check_quantization(folder, config_json.get("quantization_config") or {})
    stored = assemble(files)
    family, config = family_and_config(config_json)

    head, table = (family.safetensors_names(f"{n}.weight") for n in ("lm_head", "embed_tokens"))
    if config["tie_word_embeddings"] and head in stored:
        # As in transformers, a stored head that differs from the embeddings is used.
        if table in stored and _are_equal(stored[head].read(), stored[table].read()):
            del stored[head]
        else:
            config["tie_word_embeddings"] = False

    shapes = declared_shapes(family, config)
    found = {name: weight.info.shape for name, weight in stored.items()}
    names = match_tensors(folder, shapes, found, family.safetensors_names)
    tensors = {name: stored[theirs].info for name, theirs in names.items()}

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for name, theirs in names.items():
            yield name, stored[theirs].read()

    text = read_text_files(folder, config_json)
    info = ModelInfo(
        folder.resolve().name,
        family.name,
        config,
        text.generation,
        text.bos_token_id,
        text.special_tokens,
    )
    return Bundle(info, tensors, read_tensors, text.tokenizer_json, text.chat_template)


def _check_quantization(folder: Path, config: Any) -> None:
    """Other methods use the same tensor names for other things."""
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method not in (None, "fp8", "modelopt", "modelopt_fp4", "compressed-tensors"):
        raise ModelError(f"{folder} is quantized with {method!r}, which is not supported")
    if config.get("transform_config"):
        raise ModelError(f"{folder} rotates its weights (transform_config), which is not supported")


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.format == b.format and all(np.array_equal(a.parts[n], b.parts[n]) for n in a.parts)
