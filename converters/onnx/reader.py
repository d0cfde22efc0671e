"""An ONNX model as a bundle."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.files import read_json
from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.adapters import cut_branches, low_ranks, read_adapter_file
from jaxinfer.converters.onnx.assignment import Site, assign, verify, weights_of
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.folder import Folder
from jaxinfer.converters.onnx.gemma4 import match_gemma4
from jaxinfer.converters.onnx.genai import GENAI_CONFIG, GenAI, Interface
from jaxinfer.converters.onnx.graph import Graph, read_graph
from jaxinfer.converters.onnx.inputs import first_inputs
from jaxinfer.converters.onnx.model_config import configure
from jaxinfer.converters.onnx.pooling import read_pooler
from jaxinfer.converters.onnx.rope import rope_axes
from jaxinfer.converters.onnx.speech import read_speech
from jaxinfer.converters.onnx.speech_config import SpeechConfig
from jaxinfer.converters.onnx.towers import with_tower
from jaxinfer.converters.onnx.trace import Unexpected
from jaxinfer.converters.onnx.validation import trace_graph
from jaxinfer.converters.peft import as_weights
from jaxinfer.converters.text_files import TextAssets, read_text_files
from jaxinfer.converters.tokenizers import parsed
from jaxinfer.converters.towers import without_tower
from jaxinfer.converters.weights import Weight, bundle_of, joined
from jaxinfer.errors import ModelError
from jaxinfer.models.family import Family
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import ADAPTERS

log = logging.getLogger(__name__)

_TOKENS = 12


def read_onnx(folder: Folder) -> Bundle:
    genai, graph = folder.genai, read_graph(folder.stages)
    if isinstance(genai, SpeechConfig):
        bundle = read_speech(folder, genai, graph)
    elif genai or not (pooler := read_pooler(folder, graph)):
        bundle = _read_decoder(folder, genai, graph)
    else:
        bundle = pooler
    if genai and genai.without_effect:
        log.warning(
            "These options of genai_config.json have no effect here: %s",
            ", ".join(genai.without_effect),
        )
    return bundle


class _Decoder(NamedTuple):
    family: Family
    config: dict[str, Any]
    weights: dict[str, Weight]
    sites: dict[str, Site] = {}
    shown: dict[str, Any] = {}  # what the graph says of a config.json


def _read_decoder(folder: Folder, genai: GenAI | None, graph: Graph) -> Bundle:
    stated, towers = (genai.sizes, genai.towers) if genai else ({}, {})
    config_json = read_json(folder.path / "config.json", optional=bool(genai)) | stated
    files = {
        modality: read_adapter_file(file_beside(folder.path / GENAI_CONFIG, its.adapter))
        for modality, its in towers.items()
        if its.adapter
    }
    try:
        graph, branches = cut_branches(graph, {name for its in files.values() for name in its})
        family, config, weights, sites, shown = _follow(graph, config_json, genai)
        adapters = {modality: low_ranks(branches, sites, its) for modality, its in files.items()}
    except Unexpected as error:
        raise ModelError(
            f"{folder.stages[0].path} does not compute a {config_json.get('model_type')} model "
            f"as jaxinfer knows it: {error}"
        ) from None
    text = read_text_files(folder.path, config_json)
    if genai is None:
        return bundle_of(folder.name, family, config, weights, text)
    bundle = bundle_of(folder.name, family, config, weights, _with_ids(text, genai), genai.settings)
    rope = {"rope_parameters": {"mrope_section": shown.get("mrope_section")}}
    rope["mrope_axes"] = shown.get("mrope_axes", ())
    for modality, section in towers.items():
        try:
            bundle = with_tower(bundle, folder.path, modality, section, rope | config_json)
            bundle = joined(
                bundle, as_weights(adapters.pop(modality, {})), f"{ADAPTERS}{modality}."
            )
        except ModelError as error:
            bundle = without_tower(bundle, modality, error)
    return bundle


def _follow(graph: Graph, config_json: dict[str, Any], genai: GenAI | None) -> _Decoder:
    if not any(node.op == "Softmax" or node.op.endswith("Attention") for node in graph.nodes):
        raise Unexpected("it has no attention")
    if find_family(config_json.get("model_type")).name == "gemma4" and genai:
        return _Decoder(*match_gemma4(graph, genai))
    interface = genai.interface if genai else Interface()
    _check_names(graph, interface, genai.sizes["num_hidden_layers"] if genai else 0)

    # Far positions show RoPE's slow frequencies, where they come from a config and not a table.
    ids = positions = np.arange(_TOKENS)
    is_fused = any(node.op == "GroupQueryAttention" for node in graph.nodes)
    if not (genai or is_fused) and interface.position_ids in graph.inputs:
        context = family_and_config(config_json)[1]["max_position_embeddings"]
        positions = ids * max(min(context, 2048) // _TOKENS, 1)
    ids = ids[::-1] + 1
    inputs = first_inputs(graph, interface, ids, positions, config_json.get("head_dim") or 0)
    trace, logits = trace_graph(graph, inputs, interface.logits)
    if not (trace.tables and trace.norms and len(trace.products) > 2):
        raise Unexpected("its logits do not come from embeddings, layers and a head")
    if not np.array_equal(logits, np.asarray(trace.products[-1].result)):
        raise Unexpected("it changes the logits after the head")

    family, config = configure(config_json, trace)
    model = family.build(config)
    sites = assign(model, trace)
    verify(model, sites, trace, ids, positions)
    if axes := rope_axes(graph, interface.position_ids):
        trace.shown |= {"mrope_axes": axes, "mrope_section": [axes.count(n) for n in range(3)]}
    return _Decoder(family, config, weights_of(model, sites), sites, trace.shown)


def _check_names(graph: Graph, interface: Interface, layers: int) -> None:
    def recurs(layer: int) -> bool:
        return any(state.replace("%d", str(layer)) in graph.inputs for state in interface.states)

    def each_layer(templates: tuple[str, ...]) -> list[str]:
        numbers = [n for n in range(min(layers, len(graph.nodes))) if not recurs(n)]
        return [name.replace("%d", str(layer)) for layer in numbers for name in templates]

    for kind, wanted, present in [
        ("input", [interface.input_ids, *each_layer(interface.pasts)], graph.inputs.keys()),
        ("output", [interface.logits, *each_layer(interface.presents)], graph.outputs.keys()),
    ]:
        if missing := [name for name in wanted if name not in present]:
            raise Unexpected(f"it has no {kind} called {missing[0]}")


def _with_ids(text: TextAssets, genai: GenAI) -> TextAssets:
    """Its ids end a reply, and name those special tokens that the tokenizer's files do not."""
    text = replace(text, generation=genai.generation)
    if not text.tokenizer_json:
        return text
    added = (tokenizer := parsed(text.tokenizer_json)).get_added_tokens_decoder()
    spelt = {
        name: added[i].content if i in added else tokenizer.decode([i])
        for name, i in genai.special_ids.items()
        if 0 <= i < 2**31
    }
    return replace(text, special_tokens=spelt | text.special_tokens)
