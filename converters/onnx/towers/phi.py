"""Phi-4-multimodal's towers, as torch exports them and ONNX Runtime's optimizer then fuses them."""

from dataclasses import dataclass, field
from math import isqrt, prod
from typing import Any

import numpy as np

from jaxinfer.converters.onnx.dry_run import blank_inputs
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.survey import PRODUCTS
from jaxinfer.converters.onnx.towers.export import Export, Matched, matched
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use, Values
from jaxinfer.converters.weights import Weight
from jaxinfer.models.phi4_audio import MEL_BINS, MOST_TOKENS, TOKEN_FRAMES
from jaxinfer.models.phi4_vision import PhiVisionConfig
from jaxinfer.models.tower import table

_PUBLISHED_HEADS = {1152: 16}  # of the vision tower, by its width


@dataclass
class _Notes:
    """A graph has a copy of some nodes for each image or audio that it was traced with."""

    heads: int | None = None
    kernel: int = 0  # the values of the latest depthwise one, for a channel
    bare: list[Held] = field(default_factory=list)  # those that belong to no matrix or norm
    for_pictures: list[int] = field(default_factory=list)  # which of the products
    _used: set[Held] = field(default_factory=set)

    def __call__(self, trace: Trace, node: Node, operands: list[Any]) -> bool:
        weights = [x for x in operands if x and x.is_float and prod(x.stored.shape) > 1]
        if not weights or self._used.issuperset(weights):
            return not (node.op in PRODUCTS and not weights)
        self._used.update(weights)
        self.heads = node.attributes.get("num_heads", self.heads)
        match node.op, operands:
            case "Attention", [None, Held() as matrix, bias, *_]:
                trace.use_matrix(matrix.transposed().weight())
                trace.use_bias(bias)
            case "MultiHeadAttention", [None, None, None, Held() as biases, *_]:
                thirds = trace.values(biases).reshape(3, -1)
                for use, bias in zip(trace.products[-3:], thirds, strict=True):
                    use.bias = Weight.of(bias + (use.bias.read().decode() if use.bias else 0))
            case "Gather", [Held(rank=2) as rows, None]:
                trace.tables.append(Use(rows.weight()))
            case "Conv", [None, Held() as kernel, bias] if kernel.stored.shape[1] == 1:
                self.kernel = prod(kernel.stored.shape[1:])
                trace.use_vector(kernel.weight().reshaped((prod(kernel.stored.shape),)))
                trace.use_bias(bias)
            case op, _ if op not in (*PRODUCTS, "Conv") and (
                weights[0].rank > 2 or not trace.norms + trace.products
            ):
                self.bare += weights
            case _:
                if "vision" in weights[-1].stored.proto.name:
                    self.for_pictures.append(len(trace.products) - (node.op not in PRODUCTS))
                return False
        return True


def match_vision(export: Export) -> Matched:
    trace = export.survey(notes := _Notes())
    (hidden, pixels), *_, down, _, last = (use.weight.shape for use in trace.products)
    patch, stated = isqrt(pixels // 3), table(export.shown, "vision_config")
    heads = notes.heads or stated.get("num_attention_heads") or _PUBLISHED_HEADS.get(hidden)
    if not heads:
        raise Unexpected("it does not show its heads: put the model's config.json beside it")
    sizes = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "patch_size": patch,
        "image_size": patch * isqrt(trace.tables[0].weight.shape[0]),
        "num_hidden_layers": len(trace.norms) // 2,
        "feature_layer": -1,
        "intermediate_size": down[1],
        "out_hidden_size": last[0],
    }
    tower = export.tower(export.section.fields | sizes)
    layers = tower.config.depth
    export.check_activations(["gelu"] * (layers + 1))
    export.check_masks(*_padded_crop(export.graphs[0], tower.config), layers)
    ends = {
        f"{'global' if held.rank == 3 else 'sub'}_img_feature_extensor": Weight.of(
            trace.values(held).reshape(-1, hidden)[0]  # an exporter may have repeated it
        )
        for held in notes.bare
        if held.stored.shape[-1] == hidden
    }
    return matched(tower, trace, ends)


def _padded_crop(graph: Graph, c: PhiVisionConfig) -> tuple[dict[str, Values], Values]:
    """Inputs for crops whose last row and column of patches are padding, and which are not."""
    pixels, *others = (inputs := blank_inputs(graph, 1, c.image_size))
    is_real = np.pad(np.ones((c.side - 1, c.side - 1), bool), (0, 1))
    crops = inputs[pixels].shape[:-3]
    inputs[pixels] = np.zeros((*crops, 3, c.image_size, c.image_size), np.float32)
    for name in (name for name in others if inputs[name].ndim > 2):
        inputs[name] = np.tile(is_real, (*crops, 1, 1)).astype(inputs[name].dtype)
    return inputs, is_real.ravel()


def _longest_audio(graph: Graph) -> tuple[dict[str, Values], Values]:
    """Inputs for as many tokens as attend to each other, none of which is padding."""
    mel, *_ = (inputs := blank_inputs(graph, MOST_TOKENS * TOKEN_FRAMES, 1))
    inputs[mel] = np.zeros((*inputs[mel].shape[:-1], MEL_BINS), np.float32)
    return inputs, np.ones(-(-inputs[mel].shape[-2] // TOKEN_FRAMES), bool)


def match_audio(export: Export) -> Matched:
    trace = export.survey(notes := _Notes())
    if not notes.for_pictures:
        raise Unexpected("no name shows which of its projections is for sounds beside pictures")
    if notes.for_pictures[0] == len(trace.products) - 4:
        trace.products[-4:] = trace.products[-2:] + trace.products[-4:-2]
    mix, _, entry, _, down, *_, last = (use.weight.shape for use in trace.products)
    distances, (mean, scale, *gates) = trace.tables.pop().weight, notes.bare
    gates = [held for held in gates if prod(held.stored.shape) == entry[0]]
    sizes = {
        "nemo_conv_channels": mix[0],
        "hidden_size": entry[0],
        "intermediate_size": down[1],
        "num_blocks": len(gates) // 2,
        "kernel_size": notes.kernel,
        "bias_max_distance": distances.shape[0] // 2,
        "num_attention_heads": distances.shape[1],
        "out_hidden_size": last[0],
    }
    others = {f"encoders.{n // 2}.conv.b{n % 2 + 1}": x.weight() for n, x in enumerate(gates)}
    others |= {"global_mean": mean.weight(), "global_invstd": scale.weight()}
    tower = export.tower(export.section.fields | sizes)
    layers = tower.config.num_blocks
    export.check_activations(["relu"] * 3 + ["silu"] * 4 * layers + ["gelu"] * 2)
    export.check_masks(*_longest_audio(export.graphs[0]), layers)
    return matched(tower, trace, others | {"bias_values": distances})
