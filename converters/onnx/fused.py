"""Fused operators, most of them ONNX Runtime's own, for one sequence with an empty cache."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxinfer.converters.onnx import experts, packed, recurrent
from jaxinfer.converters.onnx.graph import Node, padded
from jaxinfer.converters.onnx.trace import Held, Mixer, Trace, Unexpected, Values


def attention_mask(tokens: int, window: int | None, *, causal: bool = True) -> Values:
    distance = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    distance = distance if causal else np.abs(distance)
    return np.where((distance >= 0) & (distance < (window or tokens)), 0, -np.inf).astype("f")


def attend(q: Values, k: Values, v: Values, scale: float, mask: Values) -> Values:
    """Attention of [tokens, heads, dim], with `mask` added to the scores."""
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = scale * np.einsum("qhd,khd->hqk", q, k) + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), v)


def _refuse_more(operands: tuple[Any, ...]) -> None:
    if any(operand is not None for operand in operands):
        raise Unexpected("it has inputs that plain attention does not")


def _normalize(trace: Trace, node: Node, x: Values, weight: Held, bias: Held | None) -> Values:
    if node.attributes.get("axis", -1) not in (-1, x.ndim - 1):
        raise Unexpected("it normalizes more than the last axis")
    default = 1e-12 if node.op.startswith(("Skip", "Embed")) else 1e-5
    trace.epsilons.append(epsilon := node.attributes.get("epsilon", default))
    if "Simplified" not in node.op and "RMS" not in node.op:
        x = x - x.mean(axis=-1, keepdims=True)
    return trace.shift(trace.scale(x / _rms(x, epsilon), weight), bias)


def _rms(x: Values, epsilon: float) -> Values:
    return np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)


def _norm(trace: Trace, node: Node, x: Values, weight: Held, bias: Any = None) -> list[Any]:
    return [_normalize(trace, node, x, weight, bias)]


def _skip_norm(
    trace: Trace, node: Node, x: Values, skip: Values, weight: Held, *vectors: Held | None
) -> list[Any]:
    beta, bias = padded((None, *vectors) if "Simplified" in node.op else vectors, 2)
    total = trace.shift(x + skip, bias)
    return [_normalize(trace, node, total, weight, beta), None, None, total]


def _embed_norm(trace: Trace, node: Node, ids: Values, *operands: Any) -> list[Any]:
    segments, words, places, kinds, weight, bias, _, positions = padded(operands, 8)
    positions = np.arange(ids.shape[1])[None] if positions is None else positions
    total = trace.look_up(words.weight(), words, ids)
    if segments is not None:
        total = total + trace.look_up(kinds.weight(), kinds, segments)
    total = total + trace.look_up(places.weight(), places, positions)
    return [_normalize(trace, node, total, weight, bias), np.array([ids.shape[1]]), total]


def _fast_gelu(trace: Trace, node: Node, x: Values, bias: Held | None = None) -> list[Any]:
    x = trace.shift(x, bias)
    return [x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2]


def _bias_gelu(trace: Trace, node: Node, x: Values, bias: Held) -> list[Any]:
    return [np.asarray(jax.nn.gelu(trace.shift(x, bias), approximate=False))]


def _quick_gelu(trace: Trace, node: Node, x: Values) -> list[Any]:
    return [x / (1 + np.exp(-node.attributes.get("alpha", 1.702) * x))]


def _rotate(trace: Trace, x: Values, positions: Values, cos: Held, sin: Held) -> Values:
    """x is [tokens, heads, dim]."""
    trace.rotations.add((cos, sin))
    return _turned(x, *(trace.values(table)[positions, None] for table in (cos, sin)))


def _turned(x: Values, c: Values, s: Values) -> Values:
    a, b, rest = np.split(x, [c.shape[-1], 2 * c.shape[-1]], axis=-1)
    return np.concatenate([a * c - b * s, b * c + a * s, rest], axis=-1)


def _rotary(trace: Trace, node: Node, x: Values, positions: Values, *tables: Held) -> list[Any]:
    node.require(interleaved=0, scale=1)
    heads = node.attributes.get("num_heads") or x.shape[2] // (2 * tables[0].stored.shape[1])
    by_head = x[0].reshape(x.shape[1], heads, -1)
    return [_rotate(trace, by_head, positions.ravel(), *tables).reshape(x.shape)]


def _standard_rotary(trace: Trace, node: Node, x: Values, *operands: Any) -> list[Any]:
    """ONNX's own, given each token's rows of the graph's one pair of tables."""
    cos, sin, positions = padded(operands, 3)
    if positions is not None:
        return _rotary(trace, node, x, positions, cos, sin)
    node.require(interleaved=0)
    if len(tables := list(trace.gathered)) != 2:
        raise Unexpected("its angles do not come from one pair of tables")
    trace.rotations.add((tables[0], tables[1]))
    by_head = x[0].reshape(x.shape[1], node.attributes["num_heads"], -1)
    return [_turned(by_head, cos[0, :, None], sin[0, :, None]).reshape(x.shape)]


def _either_rotary(trace: Trace, node: Node, *operands: Any) -> list[Any]:
    return (_rotary if node.proto.domain else _standard_rotary)(trace, node, *operands)


def _rotary_on_axes(trace: Trace, node: Node, x: Values, *operands: Any) -> list[Any]:
    """Text has the same position on all three."""
    trace.shown["mrope_section"] = node.attributes.get("mrope_section")
    return _rotary(trace, node, x, operands[0][0], *operands[1:])


def _mix(
    trace: Trace, node: Node, q: Values, k: Values, v: Values, mask: Values | None = None
) -> list[Any]:
    window = max(node.attributes.get("local_window_size", 0), 0) or None
    scale = node.attributes.get("scale") or q.shape[-1] ** -0.5
    if len(trace.rotations) > 1:
        raise Unexpected("its queries and keys have different RoPE tables")
    rotation = trace.rotations.pop() if trace.rotations else None
    trace.mixers.append(Mixer("full_attention", window, scale, rotation))
    mask = attention_mask(len(q), window) if mask is None else mask
    mixed = attend(q, k, v, scale, mask)
    return [mixed.reshape(1, len(q), -1), *(x.swapaxes(0, 1)[None] for x in (k, v))]


def _packed_attention(trace: Trace, node: Node, x: Values, *operands: Any) -> list[Any]:
    """ONNX Runtime's Attention, which holds the matrix of q, k and v."""
    matrix, bias, _mask, _past, *more = padded(operands, 4)
    _refuse_more(tuple(more))
    node.require(do_rotary=0)
    qkv = trace.shift(trace.multiply(x, matrix.transposed().weight(), matrix.transposed()), bias)
    by_head = qkv.reshape(x.shape[1], 3 * node.attributes["num_heads"], -1)
    q, k, v = np.split(by_head, 3, axis=1)
    return _mix(trace, node, q, k, v, _own_mask(node, len(q)))


def _own_mask(node: Node, tokens: int) -> Values:
    return attention_mask(tokens, None, causal=bool(node.attributes.get("unidirectional")))


def _multi_head_attention(trace: Trace, node: Node, *operands: Any) -> list[Any]:
    *qkv, bias, _padding, added = padded(operands, 6)[:6]
    _refuse_more((bias,))
    mask = _own_mask(node, tokens := qkv[0].shape[1])
    q, k, v = (x.reshape(tokens, node.attributes["num_heads"], -1) for x in qkv)
    return _mix(trace, node, q, k, v, mask if added is None else mask + added[0])


def _grouped_attention(trace: Trace, node: Node, *operands: Any) -> list[Any]:
    q, k, v, _, _, _, _, cos, sin, positions, *more = padded(operands, 16)
    q_norm, k_norm = more[4:6]
    _refuse_more((*more[:4], *more[6:]))
    node.require(softcap=0, rotary_interleaved=0, causal=1)
    if node.attributes.get("smooth_softmax") == 1:
        raise Unexpected("smooth_softmax is not supported")
    heads, kv_heads, tokens = (
        node.attributes["num_heads"],
        node.attributes["kv_num_heads"],
        q.shape[1],
    )
    qkv = q if k is None else np.concatenate([q, k, v], axis=-1)
    q, k, v = np.split(qkv.reshape(tokens, heads + 2 * kv_heads, -1), [heads, heads + kv_heads], 1)
    if q_norm:
        epsilon = node.attributes.get("qk_norm_epsilon", 1e-6)
        q, k = (trace.scale(x / _rms(x, epsilon), w) for x, w in [(q, q_norm), (k, k_norm)])
    if node.attributes.get("do_rotary"):
        positions = np.arange(tokens) if positions is None else positions.ravel()
        q, k = (_rotate(trace, x, positions, cos, sin) for x in (q, k))
    return _mix(trace, node, q, k, v)


FUSED: dict[str, Callable[..., list[Any]]] = {
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "EmbedLayerNormalization": _embed_norm,
    "BiasGelu": _bias_gelu,
    "FastGelu": _fast_gelu,
    "QuickGelu": _quick_gelu,
    "RotaryEmbedding": _either_rotary,
    "MRotaryEmbedding": _rotary_on_axes,
    "Attention": _packed_attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _grouped_attention,
    "CausalConvWithState": recurrent.convolve,
    "LinearAttentionGate": recurrent.gates,
    "LinearAttention": recurrent.linear_attention,
    "GatedRMSNorm": recurrent.gated_norm,
    "MoE": experts.mix,
    "QMoE": experts.mix_packed,
    "GatedAdd": experts.gated_add,
    "MatMulNBits": packed.multiply,
    "GatherBlockQuantized": packed.look_up,
}
