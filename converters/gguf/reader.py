"""A GGUF file as a bundle."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from jaxinfer.checkpoint import Bundle
from jaxinfer.converters.gguf.blocks import is_reencoded, weight_of
from jaxinfer.converters.gguf.config import ROPE_TABLES, read_config
from jaxinfer.converters.gguf.head_order import unpair, untile
from jaxinfer.converters.gguf.header import Header, Stored
from jaxinfer.converters.gguf.splits import model_name, read_whole_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.converters.matching import match_weights
from jaxinfer.converters.weights import bundle_of
from jaxinfer.models import find_family

log = logging.getLogger(__name__)


def read_gguf(path: Path) -> Bundle:
    header = read_whole_header(path)
    family = find_family(architecture := header.get("general.architecture", str))
    config_json = read_config(header, architecture)
    config = family.configure(config_json)
    stored = _weights_in(header, architecture, config_json["num_hidden_layers"])
    found = {name: weight_of(tensor) for name, tensor in stored.items()}
    weights = match_weights(path, family, config, found, family.gguf_names)
    if family.gguf_pairs_neighbours:
        weights |= unpair(weights, config["head_dim"])
    if "linear_num_key_heads" in config:
        weights |= untile(weights, config)
    if kinds := Counter(tensor.type.name for tensor in stored.values() if is_reencoded(tensor)):
        log.warning(
            "%s has tensors that no kernel reads (%s). They are re-encoded at 8 bits, which "
            "takes more memory and rounds them slightly.",
            path.name,
            ", ".join(f"{count} of {kind}" for kind, count in kinds.items()),
        )
    return bundle_of(model_name(path), family, config, weights, read_vocabulary(header))


def _weights_in(header: Header, architecture: str, layers: int) -> dict[str, Stored]:
    """With experts as one matrix, and without the layers that predict further tokens."""
    drafts = header.get(f"{architecture}.nextn_predict_layers", int, 0)
    unused = tuple(f"blk.{layers + i}." for i in range(min(drafts, len(header.tensors))))
    return {
        name: replace(tensor, shape=(tensor.rows, tensor.shape[-1])) if tensor.shape[2:] else tensor
        for name, tensor in header.tensors.items()
        if name not in ROPE_TABLES and not name.startswith(unused)
    }
