"""RoPE parameters, recovered from the tables of cosines and sines that a graph stores."""

from typing import Any

import numpy as np

from jaxinfer.converters.onnx.dry_run import DryRun
from jaxinfer.converters.onnx.graph import Graph
from jaxinfer.converters.onnx.trace import Held, Rotation, Unexpected, Values

_UNSTEADY = "its RoPE tables do not turn at a steady rate"


def rope_fields(rotations: set[Rotation]) -> dict[str, Any]:
    """The fields of `DecoderConfig`."""
    (cos, sin), *others = rotations
    if others:
        raise Unexpected("its layers have different RoPE tables")
    frequencies, magnitude = _frequencies(cos, sin)
    factors = _factors(frequencies, theta := _base(frequencies))
    rope: dict[str, Any] = {"rope_type": "tabulated", "factors": factors}
    if cos.otherwise and sin.otherwise:
        long_frequencies, long_magnitude = _frequencies(cos.otherwise, sin.otherwise)
        long_factors = _factors(long_frequencies, theta)
        if long_magnitude != magnitude:
            raise Unexpected("its short and long RoPE tables differ in magnitude")
        rope = {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": long_factors,
            "original_max_position_embeddings": cos.stored.shape[0],
            "factor": 1.0,
        }
    rope |= {"rope_theta": theta, "attention_factor": magnitude}
    return {"rope": rope, "rotary_dim": 2 * len(factors)}


def proportional_rope(cos: Held, sin: Held) -> dict[str, Any]:
    """Of tables with the usual frequencies, of which the slowest may stand still."""
    frequencies, magnitude = _frequencies(cos, sin)
    half, turning = len(frequencies), np.count_nonzero(frequencies)
    with np.errstate(all="ignore"):
        theta = float(f"{frequencies[turning - 1] ** (-half / np.float64(turning - 1)):.4g}")
    usual = theta ** -(np.arange(turning) / half)
    if magnitude != 1 or not np.allclose(frequencies[:turning], usual, rtol=1e-3, atol=0):
        raise Unexpected("its RoPE tables are scaled")
    share = int(turning) / half
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}


def rope_axes(graph: Graph, positions: str) -> tuple[int, ...]:
    """Which of three positions each frequency follows, if plain nodes pick the angles."""
    rotations = (n for n in graph.nodes if n.op == "RotaryEmbedding" and len(n.inputs) == 3)
    node, given = next(rotations, None), graph.inputs.get(positions)
    if not (node and given and len(given.type.tensor_type.shape.dim) == 3):
        return ()
    moved = np.eye(3, dtype=np.int64)[:, None]  # each token along one axis
    return tuple(DryRun(graph, {positions: moved})(node.inputs[2])[0].argmax(axis=0).tolist())


def _base(frequencies: Values) -> float:
    """By the two fastest, which most scalings keep in proportion. Factors mend any error."""
    with np.errstate(all="ignore"):
        theta = float(f"{(frequencies[0] / frequencies[:2][-1]) ** len(frequencies):.4g}")
    return theta if 1 < theta < 1e12 else 10_000.0


def _factors(frequencies: Values, theta: float) -> list[float]:
    if not (frequencies > 0).all():
        raise Unexpected(_UNSTEADY)
    half = len(frequencies)
    return (theta ** -(np.arange(half) / half) / frequencies).tolist()


def _frequencies(cos: Held, sin: Held) -> tuple[Values, float]:
    """Each later position refines the frequencies, past the precision of any one entry."""
    cosines, sines = cos.stored.read(), sin.stored.read()
    (length, half), magnitude = cosines.shape, float(cosines[0, 0])

    def residue(position: int) -> Values:
        stored = cosines[position].astype(np.float64) + 1j * sines[position].astype(np.float64)
        return stored / magnitude * np.exp(-1j * position * frequencies)

    frequencies = np.zeros(half)
    for position in np.geomspace(1, length - 1, 40).astype(int):
        frequencies += np.angle(residue(position)) / position
    spread = np.linspace(0, length - 1, 50).astype(int)
    if max(abs(residue(at) - 1).max() for at in spread) > 0.05:
        raise Unexpected(_UNSTEADY)
    return frequencies, magnitude
