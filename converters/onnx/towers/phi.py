"""Phi-4-multimodal's towers, as torch exports them and ONNX Runtime's optimizer then fuses them."""

from dataclasses import dataclass, field
from math import isqrt, prod
from typing import Any

from jaxinfer.converters.onnx.graph import Node
from jaxinfer.converters.onnx.survey import PRODUCTS
from jaxinfer.converters.onnx.towers.export import Export, Matched, matched
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.converters.weights import Weight
from jaxinfer.models.tower import table

_PUBLISHED_HEADS = {1152: 16}  # of the vision tower, by its width


@dataclass
class _Notes:
    """A graph has a copy of some nodes for each picture or sound that it was traced with."""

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
    crops = export.operations().get("Phi4VisionDynamicPreprocess", {})
    tower = export.tower(crops | export.sensing.fields | sizes)
    ends = {
        f"{'global' if held.rank == 3 else 'sub'}_img_feature_extensor": Weight.of(
            trace.values(held).reshape(-1, hidden)[0]  # an exporter may have repeated it
        )
        for held in notes.bare
        if held.stored.shape[-1] == hidden
    }
    return matched(tower, trace, ends)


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
    steps = export.operations().get("Phi4AudioEmbed", {})
    mel = {name.removeprefix("stft_normal/"): value for name, value in steps.items()}
    others = {f"encoders.{n // 2}.conv.b{n % 2 + 1}": x.weight() for n, x in enumerate(gates)}
    others |= {"global_mean": mean.weight(), "global_invstd": scale.weight()}
    tower = export.tower(mel | export.sensing.fields | sizes)
    return matched(tower, trace, others | {"bias_values": distances})
