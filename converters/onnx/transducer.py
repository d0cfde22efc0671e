"""The weights of a conformer and its transducer, from the graphs that torch makes of NeMo's."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.dry_run import blank_inputs
from jaxinfer.converters.onnx.file import Stored
from jaxinfer.converters.onnx.flow import Flow, check_activations
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.languages import prompt_fields
from jaxinfer.converters.onnx.speech_config import SpeechConfig
from jaxinfer.converters.onnx.survey import PRODUCTS, survey
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.converters.weights import Weight
from jaxinfer.models.encoder_decoder import EPSILON
from jaxinfer.models.family import Family

_GATES = [0, 2, 3, 1]  # where ONNX has each of torch's
_MATRICES = 11  # of a layer: 2 of an MLP, 5 of attention, 2 of its convolution, and 2 of an MLP
_ACTIVATIONS = ["silu", "sigmoid", "silu", "silu"]  # likewise
_PROBED = 300  # frames, which are more than a limited context has on one side


def match_transducer(
    folder: Path, speech: SpeechConfig, graph: Graph
) -> tuple[Family, dict[str, Any], dict[str, Weight]]:
    stated = speech.sizes["encoder_config"]
    layers, halvings = stated["num_hidden_layers"], stated["subsampling_factor"].bit_length() - 1
    is_folded = not any(node.op == "BatchNormalization" for node in graph.nodes)
    streams = speech.sizes["model_type"] == "nemotron_speech"
    trace, notes = Trace(), _Notes(set(graph.inputs), is_folded and not streams)
    survey(trace, graph, speech.outputs, notes)
    _check(graph, speech, notes)
    distances = [trace.products.pop(at) for at in reversed(notes.of_distances)][::-1]
    for layer, use in enumerate(distances):
        trace.products.insert(halvings + _MATRICES * layer + 6, use)
    if len(trace.products) < (end := halvings + _MATRICES * layers) + 5:
        raise Unexpected(f"it has too few matrices for {layers} layers and a transducer")

    stack = trace.products[halvings:end]
    convolving = [use for at, use in enumerate(stack) if at % _MATRICES in (7, 8)]
    shown = {
        "intermediate_size": stack[0].weight.shape[0],
        "num_attention_heads": notes.query_biases[1].shape[0],
        "subsampling_conv_channels": notes.kernels[0][0],
        "conv_kernel_size": notes.kernels[-1][-1],
        "attention_bias": any(use.bias for use in stack[:6]),
        "convolution_bias": any(use.bias for use in convolving),
        "scale_input": _scales_input(graph, speech.outputs[0], stated["hidden_size"]),
    }
    config_json = speech.sizes | {"encoder_config": shown | stated}
    if streams and speech.language in graph.inputs:
        config_json |= prompt_fields(folder, config_json, trace.products[end].weight.shape)
    elif streams:
        config_json["model_type"] = "nemotron_asr_streaming"
    family, config = family_and_config(config_json)
    model = family.network(config)
    weights = weights_of(model, assign(model, trace)) | _others(notes, config)
    flow = Flow(graph, speech.outputs)
    joining = ["relu"] * (1 + (streams and speech.language in graph.inputs))
    check_activations(flow.activations(), ["relu"] * halvings + _ACTIVATIONS * layers + joining)
    _check_masks(flow, graph, speech)
    return family, config, weights


@dataclass
class _Notes:
    """Of the nodes that only these models have."""

    live: set[str]  # values that depend on those of the inputs, and not only on their shapes
    has_folded_norms: bool
    of_distances: list[int] = field(default_factory=list)  # which of the products
    query_biases: list[Weight] = field(default_factory=list)  # [heads, size], two for each layer
    kernels: list[tuple[int, ...]] = field(default_factory=list)  # the shapes of depthwise ones

    def __call__(self, trace: Trace, node: Node, operands: list[Any]) -> bool:
        if node.op == "Shape" or self.live.isdisjoint(node.inputs):
            if node.op in PRODUCTS and operands[1]:
                operands[0] = None  # sinusoids, which may be stored
                self.of_distances.append(len(trace.products))
                return False
            return True
        self.live.update(filter(None, node.outputs))
        match node.op, operands:
            case "Conv", [None, Held() as kernel, *bias] if kernel.stored.shape[1] == 1:
                self._use_depthwise(trace, node, kernel, *bias)
            case "BatchNormalization", [None, *vectors]:
                scale, shift, mean, variance = map(trace.values, vectors)
                scale = scale / np.sqrt(variance + node.attributes.get("epsilon", EPSILON))
                _use_norm(trace, scale, Weight.of(shift - mean * scale))
            case "Add", [None, Held(is_float=True) as bias] if bias.rank > 1:
                *heads, size = bias.stored.shape
                self.query_biases.append(bias.weight().reshaped((math.prod(heads), size)))
            case "MultiHeadAttention", [None, None, None, Held() as biases, *_]:
                for_keys, *others = np.split(trace.values(biases), 3)
                if np.any(others):
                    raise Unexpected("it has biases for its keys or values")
                self.query_biases.insert(-1, Weight.of(for_keys))
            case "LSTM", _:
                _use_lstm(trace, node, *operands[1:])
            case _:
                return False
        return True

    def _use_depthwise(self, trace: Trace, node: Node, kernel: Held, bias: Any = None) -> None:
        self.kernels.append(shape := kernel.stored.shape)
        axes = len(shape) - 2
        node.require(strides=[axes] * axes, dilations=[1] * axes)  # the subsampling halves both
        trace.use_vector(kernel.weight().reshaped((math.prod(shape),)))
        if axes == 1 and self.has_folded_norms:  # the bias is then the norm's, if not its own too
            _use_norm(trace, np.ones(shape[0], np.float32), bias and bias.weight())
        elif bias:
            trace.use_bias(bias)


def _use_norm(trace: Trace, scale: Any, shift: Weight | None) -> None:
    trace.use_vector(Weight.of(scale))
    trace.norms[-1].bias = shift


def _use_lstm(trace: Trace, node: Node, *operands: Any) -> None:
    node.require(direction=b"forward", input_forget=0, clip=None)
    node.require(activations=[b"Sigmoid", b"Tanh", b"Tanh"])
    if not all(operands[:3]) or any(operands[6:]):
        raise Unexpected("it must have stored weights and biases, and no peepholes")
    *matrices, biases = operands[:3]
    for matrix, bias in zip(matrices, trace.values(biases).reshape(2, -1), strict=True):
        order = np.arange(len(bias)).reshape(4, -1)[_GATES].ravel()
        if matrix.stored.shape[:-1] != (1, len(bias)):
            raise Unexpected("its weights and its biases differ in size")
        weight = matrix.weight().flattened().rows(order)
        trace.products.append(Use(weight, bias=Weight.of(bias[order])))


def _check(graph: Graph, speech: SpeechConfig, notes: _Notes) -> None:
    stated = speech.sizes["encoder_config"]
    layers, bins = stated["num_hidden_layers"], stated["num_mel_bins"]
    if not notes.kernels:
        raise Unexpected("it has no depthwise convolution")
    if (len(notes.of_distances), len(notes.query_biases)) != (layers, 2 * layers):
        raise Unexpected(
            f"each of {layers} layers needs a matrix and two biases for relative positions, "
            f"and it has {len(notes.of_distances)} and {len(notes.query_biases)} in all"
        )
    sizes = [size.dim_value for size in graph.inputs[speech.mel].type.tensor_type.shape.dim]
    if any(sizes[1:]) and bins not in sizes:
        raise Unexpected(f"{speech.mel} does not have {bins} mel bins")


def _check_masks(flow: Flow, graph: Graph, speech: SpeechConfig) -> None:
    """Each frame must see all that it is given with: all the audio, or a chunk and its cache."""
    stated = speech.sizes["encoder_config"]
    factor, cached = stated["subsampling_factor"], stated.get("sliding_window", 0)
    chunk = stated["default_num_lookahead_tokens"] + 1 if cached else _PROBED
    size = factor * chunk + (factor + 1) * bool(cached)
    masks = flow.masks(blank_inputs(graph, size, max(size, cached)))
    if len(masks) != stated["num_hidden_layers"]:
        raise Unexpected(f"it has {len(masks)} attentions, and not one for each layer")
    if limited := [layer for layer, mask in enumerate(masks) if not mask.all()]:
        raise Unexpected(
            f"the mask of layer {limited[0]} hides frames that {GENAI_CONFIG} has in its context"
        )


def _scales_input(graph: Graph, output: str, hidden: int) -> bool:
    """Whether a product with the root of the width comes just before the first layer."""
    constants, factor = dict(graph.stored), 1.0
    for node in graph.leading_to(output):
        tensor = node.attributes.get("value") if node.op == "Constant" else None
        if tensor and not tensor.data_location:
            constants[node.outputs[0]] = Stored(tensor)
        elif node.op in PRODUCTS:
            factor = 1.0
        elif node.op == "Mul":
            floats = [x for x in map(constants.get, node.inputs) if x and Held(x).is_float]
            factor *= math.prod(x.read().item() for x in floats if math.prod(x.shape) == 1)
        elif node.op.endswith("LayerNormalization"):
            break
    else:
        raise Unexpected("it has no LayerNormalization node: export it with opset 17 or later")
    if factor != 1 and not math.isclose(factor, hidden**0.5, rel_tol=1e-3):
        raise Unexpected(f"it scales its frames by {factor:g}")
    return factor != 1


def _others(notes: _Notes, config: dict[str, Any]) -> dict[str, Weight]:
    """The query biases, and statistics with which a batch norm only scales and shifts."""
    hidden, weights = config["hidden_size"], {}
    statistics = {"running_mean": 0.0, "running_var": 1 - EPSILON}
    for at, bias in enumerate(notes.query_biases):
        layer = f"encoder.layers.{at // 2}"
        if math.prod(bias.shape) != hidden:
            raise Unexpected(f"a bias of the queries of {layer} is {bias.shape}")
        weights[f"{layer}.self_attn.bias_{'uv'[at % 2]}"] = bias.reshaped((hidden,))
        for name, value in statistics.items() if config["left_context"] is None else ():
            weights[f"{layer}.conv.norm.{name}"] = Weight.of(np.full(hidden, value, np.float32))
    return weights
