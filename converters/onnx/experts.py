"""ONNX Runtime's mixtures of experts, in floats and in integers."""

import math
from typing import Any

import numpy as np

from jaxinfer.converters.onnx import packed
from jaxinfer.converters.onnx.graph import Node, padded
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use, Values
from jaxinfer.converters.weights import Weight


def mix(trace: Trace, node: Node, x: Values, scores: Values, *operands: Any) -> list[Values]:
    first, first_bias, second, second_bias, *others = padded(operands, 4)
    _refuse(trace, [first_bias, second_bias], others)
    stacks = (held.weight().flattened() for held in (first, second))
    return [_mix(trace, node, x, scores, *stacks)]


def mix_packed(trace: Trace, node: Node, x: Values, scores: Values, *operands: Any) -> list[Values]:
    given = padded(operands, 11)
    _refuse(trace, [given[2], given[5]], [*given[6:9], *given[11:]])
    bits = node.attributes.get("expert_weight_bits", 4)
    node.require(quant_type=b"int", fc1_expert_weight_bits=bits, fc2_expert_weight_bits=bits)
    (experts, rows, _), hidden = given[0].stored.shape, x.shape[-1]

    def stack(codes: Held, scales: Held, zeros: Held | None, rows: int, columns: int) -> Weight:
        is_raw = codes.stored.shape == (experts, rows, columns * bits // 8)
        if not is_raw or node.attributes.get("weights_prepacked") == 1:
            raise Unexpected(
                "its experts are prepacked for CUDA. Build the model with qmoe_weights_prepacked=0"
            )
        group = node.attributes.get("block_size") or columns
        return packed.weight_of((experts * rows, columns), bits, group, codes, scales, zeros)

    first = stack(given[0], given[1], given[9], rows, hidden)
    second = stack(given[3], given[4], given[10], hidden, rows // 2)
    return [_mix(trace, node, x, scores, first, second)]


def gated_add(trace: Trace, node: Node, x: Values, y: Values, gate: Values) -> list[Values]:
    """The shared expert's last product came before that of its gate."""
    trace.shown["shared_expert_intermediate_size"] = trace.products[-2].weight.shape[1]
    return [x + y * gate]


def _refuse(trace: Trace, biases: list[Held | None], others: list[Any]) -> None:
    if any(bias and trace.values(bias).any() for bias in biases):
        raise Unexpected("its experts have biases")
    if any(other is not None for other in others):
        raise Unexpected("it has inputs that plain experts do not")


def _mix(
    trace: Trace, node: Node, x: Values, scores: Values, gate_up: Weight, down: Weight
) -> Values:
    """The first stack's use keeps x as its input, and the last keeps each expert's share."""
    node.require(activation_alpha=1, activation_beta=0, use_sparse_mixer=0, swiglu_limit=math.inf)
    if [node.attributes.get(name) for name in ("activation_type", "swiglu_fusion")] != [
        b"swiglu",
        1,
    ]:
        raise Unexpected("its experts are not SwiGLU with interleaved rows")
    chosen, normalize = (
        node.attributes.get(name, 0) for name in ("k", "normalize_routing_weights")
    )
    trace.shown |= {"num_experts": scores.shape[1], "num_experts_per_tok": chosen}
    trace.shown |= {"moe_intermediate_size": down.shape[1], "norm_topk_prob": bool(normalize)}

    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    kept = np.where(odds >= np.sort(odds)[:, -chosen, None], odds, 0)
    shares = kept / (kept if normalize else odds).sum(axis=1, keepdims=True)
    gate, up = (gate_up.rows(np.arange(first, gate_up.shape[0], 2)) for first in (0, 1))
    result = trace.stand_in(x.shape)
    trace.products += [Use(gate, given=x), Use(up), Use(down, given=shares, result=result)]
    return result
