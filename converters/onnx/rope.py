"""RoPE parameters, recovered from the tables of cosines and sines that a graph stores."""

from typing import Any

import numpy as np

from jaxinfer.converters.onnx.trace import Held, Rotation, Unexpected, Values

_THETA = 10_000.0  # any will do, as the factors make up the difference


def rope_fields(rotations: set[Rotation]) -> dict[str, Any]:
    """The fields of `DecoderConfig`."""
    (cos, sin), *others = rotations
    if others:
        raise Unexpected("its layers have different RoPE tables")
    factors, magnitude = _fit(cos, sin)
    rope: dict[str, Any] = {"rope_type": "tabulated", "factors": factors}
    if cos.otherwise and sin.otherwise:
        long_factors, long_magnitude = _fit(cos.otherwise, sin.otherwise)
        if long_magnitude != magnitude:
            raise Unexpected("its short and long RoPE tables differ in magnitude")
        rope = {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": long_factors,
            "original_max_position_embeddings": cos.stored.shape[0],
            "factor": 1.0,
        }
    rope |= {"rope_theta": _THETA, "attention_factor": magnitude}
    return {"rope": rope, "rotary_dim": 2 * len(factors)}


def _fit(cos: Held, sin: Held) -> tuple[list[float], float]:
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
    if not (frequencies > 0).all() or max(abs(residue(at) - 1).max() for at in spread) > 0.05:
        raise Unexpected("its RoPE tables do not turn at a steady rate")
    return (_THETA ** -(np.arange(half) / half) / frequencies).tolist(), magnitude
