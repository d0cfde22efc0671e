"""ONNX Runtime's operators for convolutions and linear attention, from an empty state."""

from typing import Any

import numpy as np

from jaxinfer.converters.onnx.graph import Node
from jaxinfer.converters.onnx.trace import Held, Mixer, Trace, Unexpected, Values


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def convolve(
    trace: Trace, node: Node, x: Values, weight: Held, bias: Held | None = None, _past: Any = None
) -> list[Values]:
    """x is [1, channels, tokens]."""
    node.require(ndim=1, state_window=0)
    if (activation := node.attributes.get("activation", b"none")) not in (b"none", b"silu"):
        raise Unexpected(f"the activation {activation.decode()} is not supported")
    (_, _, taps), tokens = weight.stored.shape, x.shape[2]
    trace.mixers.append(Mixer("conv"))
    trace.shown |= {"conv_L_cache": taps, "linear_conv_kernel_dim": taps}
    trace.use_vector(weight.weight().by_tap())
    earlier, by_tap = np.pad(x[0].T, ((taps - 1, 0), (0, 0))), trace.values(weight)[:, 0].T
    out = trace.shift(np.sum([w * earlier[i : i + tokens] for i, w in enumerate(by_tap)], 0), bias)
    return [(out * sigmoid(out) if activation == b"silu" else out).T[None]]


def gates(trace: Trace, node: Node, a: Values, bias: Held, rate: Held, b: Values) -> list[Values]:
    trace.use_vector(rate.weight())
    return [np.logaddexp(0, trace.shift(a, bias)) * trace.values(rate), sigmoid(b)]


def linear_attention(trace: Trace, node: Node, *operands: Any) -> list[Values]:
    node.require(update_rule=b"gated_delta", state_window=0)
    *qkv, _past, log_decay, beta = operands
    keys, values = node.attributes["q_num_heads"], node.attributes["kv_num_heads"]
    heads = keys, keys, values
    q, k, v = (x.reshape(x.shape[1], n, -1) for x, n in zip(qkv, heads, strict=True))
    trace.mixers[-1] = Mixer("linear_attention")  # its convolution came first
    trace.shown |= {"linear_num_key_heads": keys, "linear_key_head_dim": k.shape[2]}
    trace.shown |= {"linear_num_value_heads": values, "linear_value_head_dim": v.shape[2]}

    q, k = (x.repeat(values // keys, axis=1) for x in (q, k))
    state, out = np.zeros((values, k.shape[2], v.shape[2]), np.float32), np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(log_decay[0, t])[:, None, None]
        change = beta[0, t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * change[:, None]
        out[t] = np.einsum("hk,hkv->hv", q[t], state)
    return [(node.attributes.get("scale") or k.shape[2] ** -0.5) * out.reshape(1, len(v), -1)]


def gated_norm(trace: Trace, node: Node, x: Values, weight: Held, z: Values) -> list[Values]:
    node.require(activation=b"silu")
    heads = x.reshape(-1, *weight.stored.shape)
    size = np.sqrt((heads**2).mean(axis=1, keepdims=True) + node.attributes.get("epsilon", 1e-5))
    return [trace.scale(heads / size, weight).reshape(z.shape) * z * sigmoid(z)]
