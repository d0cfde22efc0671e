"""A transformers folder as a bundle."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxinfer.checkpoint import Bundle, ModelInfo, TensorInfo
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import declared_shapes, family_and_config, match_tensors
from jaxinfer.converters.safetensors.shards import list_tensors
from jaxinfer.converters.text_files import read_text_files
from jaxinfer.errors import ModelError
from jaxinfer.quant import Floats, Tensor


def read_safetensors(folder: Path) -> Bundle:
    stored = {
        n: t for n, t in list_tensors(folder).items() if not n.endswith("rotary_emb.inv_freq")
    }
    config_json = read_json(folder / "config.json")
    if config_json.get("quantization_config"):
        raise ModelError(f"{folder} holds quantized safetensors, which are not supported yet")
    family, config = family_and_config(config_json)

    head, table = (family.safetensors_names(f"{n}.weight") for n in ("lm_head", "embed_tokens"))
    if config["tie_word_embeddings"] and head in stored:
        # As in transformers, a stored head that differs from the embeddings is used.
        if table in stored and np.array_equal(stored[head].read(), stored[table].read()):
            del stored[head]
        else:
            config["tie_word_embeddings"] = False

    shapes = declared_shapes(family, config)
    found = {name: tensor.shape for name, tensor in stored.items()}
    names = match_tensors(folder, shapes, found, family.safetensors_names)
    tensors = {n: TensorInfo(Floats.of(stored[names[n]].dtype), shapes[n]) for n in names}

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for name, theirs in names.items():
            yield name, Tensor.of_floats(stored[theirs].read())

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
