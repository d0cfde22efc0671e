"""A GGUF file as a bundle."""

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.gguf.architectures import ARCHITECTURES
from jaxinfer.converters.gguf.blocks import is_reencoded, weight_of
from jaxinfer.converters.gguf.config import read_config
from jaxinfer.converters.gguf.head_order import unpair, untile
from jaxinfer.converters.gguf.header import Header, Stored
from jaxinfer.converters.gguf.keys import refuse_unsupported, require_model
from jaxinfer.converters.gguf.pooling import HEAD_TENSORS, for_pooling, read_head
from jaxinfer.converters.gguf.projectors import with_projector
from jaxinfer.converters.gguf.rope import ROPE_TABLES
from jaxinfer.converters.gguf.splits import read_whole_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.converters.matching import match_predictor, match_weights
from jaxinfer.converters.names import model_name
from jaxinfer.converters.weights import Weight, bundle_of
from jaxinfer.errors import ModelError
from jaxinfer.models.registry import find_family

log = logging.getLogger(__name__)

Tensors = dict[str, Stored]
_COPIES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")


def read_gguf(path: Path, projector: Path | None = None) -> Bundle:
    header = read_whole_header(path)
    require_model(header)
    architecture = header.get("general.architecture", str)
    if architecture not in ARCHITECTURES and find_family(architecture).gguf_names is None:
        raise ModelError(f"{path} is a {architecture} model, which is read only from other formats")
    refuse_unsupported(header, architecture)
    config_json = read_config(header, architecture)
    family = find_family(config_json["model_type"])
    assert family.gguf_names
    config = family.configure(config_json)
    stored, predictor = _tensors_in(header, architecture, config_json["num_hidden_layers"])
    stored = {
        n: its
        for n, its in stored.items()
        if not (family.spare and re.search(family.spare(config), n))
    }
    found, text = _weights(stored), read_vocabulary(header)
    if head := read_head(header, architecture):
        found = {name: its for name, its in found.items() if not HEAD_TENSORS.fullmatch(name)}
        found |= {family.gguf_names(name): weight for name, weight in head.weights.items()}
        config, text = head.added_to(config), for_pooling(header, text)
    weights = match_weights(path, family, config, found, family.gguf_names)
    find = partial(_weights, predictor)
    weights |= match_predictor(path, family, config, find, family.gguf_predictor_names)
    if family.gguf_pairs_neighbours:
        weights |= unpair(weights, config["head_dim"])
    if architecture.startswith("qwen35"):
        weights |= untile(weights, config)
    if kinds := Counter(tensor.type.name for tensor in stored.values() if is_reencoded(tensor)):
        log.warning(
            "%s has tensors that no kernel reads (%s). They are re-encoded at 8 bits, which "
            "takes more memory and rounds them slightly.",
            path.name,
            ", ".join(f"{count} of {kind}" for kind, count in kinds.items()),
        )
    bundle = bundle_of(model_name(path), family, config, weights, text)
    return with_projector(bundle, header, projector) if projector else bundle


def _weights(stored: Tensors) -> dict[str, Weight]:
    return {name: weight_of(tensor) for name, tensor in stored.items()}


def _tensors_in(header: Header, architecture: str, layers: int) -> tuple[Tensors, Tensors]:
    """With experts as one matrix: the model's, and as block 0 those of its predictor."""
    tensors = {
        name: replace(tensor, shape=(tensor.rows, tensor.shape[-1])) if tensor.shape[2:] else tensor
        for name, tensor in header.tensors.items()
        if name not in ROPE_TABLES
    }
    count = min(header.get(f"{architecture}.nextn_predict_layers", int, 0), len(tensors))
    blocks = tuple(f"blk.{layers + i}." for i in range(count))
    predictor = {
        name.replace(blocks[0], "blk.0."): tensor
        for name, tensor in tensors.items()
        if name.startswith(blocks[:1]) and not name.endswith(_COPIES)
    }
    return {n: tensor for n, tensor in tensors.items() if not n.startswith(blocks)}, predictor
