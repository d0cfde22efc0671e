"""An ONNX model that embeds, reranks or classifies."""

import logging
from typing import Any

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import family_and_config, family_of
from jaxinfer.converters.onnx.assignment import agree, assign, replaying, weights_of
from jaxinfer.converters.onnx.folder import Folder
from jaxinfer.converters.onnx.genai import Interface
from jaxinfer.converters.onnx.graph import Graph
from jaxinfer.converters.onnx.inputs import first_inputs
from jaxinfer.converters.onnx.trace import Unexpected
from jaxinfer.converters.onnx.validation import trace_graph
from jaxinfer.converters.pooling import Head, read_head
from jaxinfer.converters.text_files import read_text_files
from jaxinfer.converters.weights import Weight, bundle_of
from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.family import Family
from jaxinfer.models.task import POOLING

log = logging.getLogger(__name__)

_POOLED, _STATES = "sentence_embedding", ("last_hidden_state", "token_embeddings")
_IDS = np.arange(17, 5, -1)  # none of which pads


def read_pooler(folder: Folder, graph: Graph) -> Bundle | None:
    """None for a model that generates."""
    config_json = read_json(folder.path / "config.json")
    try:
        family = family_of(config_json)
    except ModelError:  # a decoder's family may still show in its graph
        return None
    if not (head := read_head(folder.path, family, config_json)):
        return None
    family, config = family_and_config(config_json)
    try:
        weights = _follow(graph, family, config, head)
    except Unexpected as error:
        raise ModelError(
            f"{folder.stages[0].path} does not compute a {family.name} model "
            f"as jaxinfer knows it: {error}"
        ) from None
    if "modes" not in head.fields and _POOLED not in graph.outputs:
        log.warning("The ONNX model names no pooling, so it takes the mean: see pooling.mode")
        head.fields["normalizes"] = True
    text = read_text_files(folder.path, config_json)
    return bundle_of(folder.name, family, head.added_to(config), weights, text)


def _follow(graph: Graph, family: Family, config: dict[str, Any], head: Head) -> dict[str, Weight]:
    wanted = ["logits"] if head.fields.get("labels") else [_POOLED, *_STATES]
    if not (output := next((name for name in wanted if name in graph.outputs), None)):
        raise Unexpected(f"it has no output called {wanted[0]}")
    each = np.arange(len(_IDS))
    has_segments = "token_type_ids" in graph.inputs and config.get("type_vocab_size", 0) > 1
    segments = each // 7 * has_segments
    given = _IDS, each, config.get("head_dim", 0)
    inputs = first_inputs(graph, Interface(), *given, token_type_ids=segments)
    trace, theirs = trace_graph(graph, inputs, output)

    is_pooled = output not in _STATES
    network = family.network(head.added_to(config) | ({} if is_pooled else {POOLING: {}}))
    sites = assign(network, trace, has_head=False)
    weights = weights_of(network, sites)
    if bias := declared_weights(network).get("position_bias"):
        tables = [its.weight() for its in trace.gathered]
        if [np.prod(table.shape) for table in tables] != [*bias.shape]:
            raise Unexpected("it has no table of position biases")
        weights["position_bias"] = tables[0].reshaped(bias.shape)
    network, step = replaying(network, weights, sites, trace, len(_IDS))
    tokens: Any = _IDS, each, segments
    ours = network.token_states(tokens[0], tokens[1], tokens[2], step)
    if is_pooled:
        edges: Any = np.array([0, len(_IDS)])
        ours = network.pooler(ours, edges, edges[:1], step)
    if output == _POOLED and agree(trace, np.asarray(ours) / np.linalg.norm(ours), theirs):
        head.fields["normalizes"] = True
    elif not agree(trace, np.asarray(ours), theirs):
        raise Unexpected(f"it gives another {output}")
    return weights if is_pooled else weights | head.weights
