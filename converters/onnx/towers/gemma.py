"""Gemma 4's towers, as Microsoft's mobius exports them."""

from dataclasses import dataclass, field
from math import isqrt
from typing import Any

import numpy as np

from jaxinfer.converters.onnx.dry_run import blank_inputs
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.survey import PRODUCTS
from jaxinfer.converters.onnx.towers.export import Export, Matched, matched
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use, Values
from jaxinfer.converters.weights import Weight
from jaxinfer.layers.basic import Linear
from jaxinfer.layers.weights import modules
from jaxinfer.models.tower import Fields, Tower

_LIMITS = "input_min", "input_max", "output_min", "output_max"
_VISION_NORMS, _AUDIO_MATRICES = 7, 11  # of a layer
_AUDIO_ACTIVATIONS = ["silu", "Tanh", "sigmoid", "silu", "silu"]  # likewise. The second is its cap
_PROBED = 512  # mel frames


@dataclass
class _Notes:
    limits: list[list[float]] = field(default_factory=list)  # of each product
    others: list[Weight] = field(default_factory=list)
    angles: Held | None = None  # the table of cosines
    epsilon: float | None = None
    _clipped: dict[str, list[float]] = field(default_factory=dict)
    _product: str = ""  # the latest one's result

    def __call__(self, trace: Trace, node: Node, operands: list[Any]) -> bool:
        if node.op == "RMSNormalization":
            self.epsilon = node.attributes.get("epsilon")
        match node.op, operands:
            case "Clip", [None, Held(is_float=True) as low, Held() as high]:
                self._clipped[node.outputs[0]] = both = [
                    trace.values(x).item() for x in (low, high)
                ]
                if node.inputs[0] == self._product:
                    self.limits[-1][2:] = both
            case "Gather", [Held(rank=3) as table, _]:
                trace.tables[:] = [Use(table.weight().flattened())]
            case "Gather", [Held(rank=2) as table, _]:
                self.angles = self.angles or table
            case "LayerNormalization", [None, Held() as scale]:
                self.others.append(scale.weight())
            case _, [Held(rank=1, is_float=True) as scale] if node.op in ("Exp", "Softplus"):
                self.others.append(scale.weight())
            case "Conv", [None, Held(rank=3) as kernel]:
                trace.use_vector(kernel.weight().reshaped((np.prod(kernel.stored.shape).item(),)))
            case _:
                if node.op in (*PRODUCTS, "Conv") and operands[1]:
                    operands[0], self._product = None, node.outputs[0]  # it may be of sinusoids
                    before = self._clipped.get(node.inputs[0], [-np.inf, np.inf])
                    self.limits.append([*before, -np.inf, np.inf])
                return False
        return True

    @property
    def fields(self) -> Fields:
        clips = bool(np.isfinite(self.limits).any())
        return {"use_clipped_linears": clips, "rms_norm_eps": self.epsilon}

    def clips_of(self, tower: Tower) -> dict[str, Weight]:
        maps = [name for name, module in modules(tower) if type(module) is Linear]
        return {
            name.removesuffix("linear") + end: Weight.of(np.array([limit], np.float32))
            for name, limits in zip(maps, self.limits, strict=False)
            if name.endswith(".linear") and tower.config.use_clipped_linears
            for end, limit in zip(_LIMITS, limits, strict=True)
        }


def match_vision(export: Export) -> Matched:
    trace = export.survey(notes := _Notes())
    plain = [*trace.norms[3:-1:_VISION_NORMS], trace.norms[-1]]  # of values, and of the result
    if any((use.weight.read().decode() != 1).any() for use in plain):
        raise Unexpected("it has weights for norms that take none")
    trace.norms[:] = [use for use in trace.norms if not any(use is each for each in plain)]
    first, q, k, *_, down, last = (use.weight.shape for use in trace.products)
    (dim,) = trace.norms[1].weight.shape
    sizes = {
        "hidden_size": first[0],
        "patch_size": isqrt(first[1] // 3),
        "position_embedding_size": trace.tables[0].weight.shape[0] // 2,
        "num_hidden_layers": len(plain) - 1,
        "head_dim": dim,
        "num_attention_heads": q[0] // dim,
        "num_key_value_heads": k[0] // dim,
        "intermediate_size": down[1],
        "out_hidden_size": last[0],
    }
    ids = {"boi_token_id": export.token_id("<|image>"), "eoi_token_id": export.token_id("<image|>")}
    tower = export.tower(export.section.fields | ids | notes.fields | sizes)
    turns = tower.config.rope_theta ** -(np.arange(dim // 4) / (dim // 4))
    if (
        not notes.angles
        or abs(trace.values(notes.angles)[9, : dim // 4] - np.cos(9 * turns)).max() > 0.01
    ):
        raise Unexpected(f"its RoPE's theta is not {tower.config.rope_theta}")
    layers = tower.config.num_hidden_layers
    export.check_activations(["gelu"] * layers)
    export.check_masks(*_padded_picture(export.graphs[0], tower), layers)
    return matched(tower, trace, notes.clips_of(tower))


def _padded_picture(graph: Graph, tower: Any) -> tuple[dict[str, Values], Values]:
    """Inputs for a square that leaves some patches over, and which are its own."""
    c = tower.config
    inputs = blank_inputs(graph, c.max_soft_tokens * tower.patches, 1)
    if not (name := next((name for name, x in inputs.items() if x.shape[2:] == (2,)), None)):
        raise Unexpected("it takes no positions of patches")
    blank = inputs[name]
    side = isqrt(blank.shape[1] // tower.patches - 1) * c.pooling_kernel_size
    places = np.full(blank.shape, -1, blank.dtype)
    places[:, : side**2] = np.indices((side, side))[::-1].reshape(2, -1).T
    return inputs | {name: places}, places[0, :, 0] >= 0


def match_audio(export: Export) -> Matched:
    trace = export.survey(notes := _Notes())
    first, second, entry, *_, last = (use.weight.shape for use in trace.products)
    layers = (len(trace.products) - 5) // _AUDIO_MATRICES
    sizes = {
        "subsampling_conv_channels": (first[0], second[0]),
        "hidden_size": entry[0],
        "num_hidden_layers": layers,
        "num_attention_heads": entry[0] // notes.others[-1].shape[0],
        "out_hidden_size": last[0],
        "output_proj_dims": last[1],
    }
    stated = export.section.fields | {"eoa_token_index": export.token_id("<audio|>")}
    tower = export.tower(stated | notes.fields | sizes | _attention(export))
    export.check_activations(["relu"] * 2 + _AUDIO_ACTIVATIONS * layers)
    names = ["layer0.scale", "layer1.scale"]
    names += [f"layers.{n}.self_attn.per_dim_scale" for n in range(layers)]
    return matched(
        tower, trace, dict(zip(names, notes.others, strict=False)) | notes.clips_of(tower)
    )


def _attention(export: Export) -> Fields:
    """How many frames one attends to, counting back from itself, and the cap of their scores."""
    graph, flow = export.graphs[0], export.flows[0]
    masks, run = flow.masks(inputs := blank_inputs(graph, _PROBED, 1)), flow.run(inputs)
    reach = int(masks[0].sum(axis=1).max())
    for layer, mask in enumerate(masks):
        back = np.subtract.outer(*map(np.arange, mask.shape))
        if reach == len(mask) or not np.array_equal(mask, (back >= 0) & (back < reach)):
            raise Unexpected(f"its layer {layer} does not attend to the latest {reach} frames")
    divisions = (graph.makers[node.inputs[0]] for node in flow.nodes if node.op == "Tanh")
    caps = [float(run(node.inputs[1]).max()) for node in divisions if node.op == "Div"]
    if caps != caps[:1] * len(masks) or not caps:
        raise Unexpected("its layers do not have one cap for their attention's scores")
    return {
        "attention_chunk_size": reach,
        "attention_context_left": reach + 1,
        "attention_logit_cap": caps[0],
    }
