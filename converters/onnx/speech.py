"""An onnxruntime-genai speech model as a bundle.

Its graphs are joined into one, whose weights are taken by their order and their shapes.
"""

import json
import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs
from tokenizers import Tokenizer, decoders

from jaxinfer.checkpoint.bundle import Bundle, GenerationDefaults
from jaxinfer.converters.files import read_json
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.folder import Folder
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.onnx.graph import Graph
from jaxinfer.converters.onnx.speech_config import SpeechConfig
from jaxinfer.converters.onnx.trace import Unexpected
from jaxinfer.converters.onnx.transducer import match_transducer
from jaxinfer.converters.onnx.whisper import match_whisper
from jaxinfer.converters.silero import read_silero
from jaxinfer.converters.text_files import TextAssets, read_text_files
from jaxinfer.converters.weights import bundle_of
from jaxinfer.errors import ModelError
from jaxinfer.models import silero
from jaxinfer.models.encoder_decoder import EPSILON


def read_speech(folder: Folder, speech: SpeechConfig, graph: Graph) -> Bundle:
    is_whisper = (kind := speech.sizes["model_type"]) == "whisper"
    text = read_text_files(folder.path, {}) if is_whisper else _read_pieces(folder.path)
    try:
        _check_names(graph, speech)
        _check_epsilons(graph)
        match = partial(match_whisper, text=text) if is_whisper else match_transducer
        family, config, weights = match(folder.path, speech, graph)
    except Unexpected as error:
        raise ModelError(
            f"{folder.path} does not hold a {kind} model as jaxinfer knows it: {error}"
        ) from None
    text = replace(text, generation=structs.replace(text.generation, **speech.sampling))
    bundle = bundle_of(folder.name, family, config, weights, text, speech.settings)
    if speech.detector is None:
        return bundle
    detector = read_silero(file_beside(folder.path / GENAI_CONFIG, speech.detector))
    return bundle.joined(detector, silero.PREFIX)


def _check_names(graph: Graph, speech: SpeechConfig) -> None:
    taken = {name for node in graph.nodes for name in node.inputs}
    for file, forwarded in speech.stages:
        for output, later in forwarded.items():
            if later not in graph.outputs:
                raise Unexpected(f"{file} has no output called {output}")
            if graph.outputs[later] not in taken:
                raise Unexpected(f"it has no input called {later}")
    if speech.mel not in graph.inputs:
        raise Unexpected(f"it has no input called {speech.mel}")
    if missing := [name for name in speech.outputs if name not in graph.outputs]:
        raise Unexpected(f"it has no output called {missing[0]}")


def _check_epsilons(graph: Graph) -> None:
    for node in (node for node in graph.nodes if node.op.endswith("LayerNormalization")):
        epsilon = node.attributes.get("epsilon", EPSILON)
        if not (isinstance(epsilon, float) and math.isclose(epsilon, EPSILON, rel_tol=0.01)):
            raise Unexpected(f"the epsilon of {node} is not {EPSILON}")


def _read_pieces(folder: Path) -> TextAssets:
    """Nemotron's lacks a decoder, and has a key that the library refuses. <en-US> is no text."""
    path = folder / "tokenizer.json"
    content = {key: value for key, value in read_json(path).items() if key != "pretokenizer"}
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{path} is not valid: {error}") from None
    tokenizer.decoder = tokenizer.decoder or decoders.Metaspace()
    tags = (piece for piece in tokenizer.get_vocab() if re.fullmatch("<(?!0x).+>", piece))
    tokenizer.add_special_tokens(sorted(tags))
    return TextAssets(GenerationDefaults(), tokenizer.to_str())
