"""The quantized KV types, encoded independently in float64 from their description."""

import numpy as np
from scipy.linalg import hadamard

from tests.support.matrices import E2M1, E4M3

# The codes of keys and of values, and whether each is rotated.
TYPES = {
    "int8": [("int8", True), ("int8", False)],
    "fp8": [("fp8", True), ("fp8", False)],
    "k8v4": [("fp8", True), ("nvfp4", True)],
    "nvfp4": [("nvfp4", True), ("nvfp4", True)],
}


def rotate(x, rotated):
    return x @ hadamard(x.shape[-1]) / np.sqrt(x.shape[-1]) if rotated else x


def nearest(table, x):
    """Of two that are equally near, the even code."""
    sizes = table[: len(table) // 2 - (table is E4M3)]  # its last code is NaN
    lower, upper = (
        np.searchsorted((sizes[1:] + sizes[:-1]) / 2, abs(x), s) for s in ("left", "right")
    )
    return np.sign(x) * sizes[np.where(lower % 2, upper, lower)]


def stored(x, codes, rotated):
    """The value of each code, and the scale that goes with it."""
    size = {"int8": min(64, x.shape[-1]), "fp8": x.shape[-1], "nvfp4": 16}[codes]
    groups = rotate(x.astype(np.float64), rotated).reshape(*x.shape[:-1], -1, size)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    if codes == "nvfp4":
        scale = nearest(E4M3, np.clip(largest / 6, 2**-9, 448))
        values = nearest(E2M1, groups / scale)
    else:
        scale = (largest / (127 if codes == "int8" else 448)).astype(np.float16).astype(np.float64)
        scaled = groups / np.where(scale, scale, 1)
        values = np.clip(np.rint(scaled), -127, 127) if codes == "int8" else nearest(E4M3, scaled)
    return values.reshape(x.shape), np.broadcast_to(scale, groups.shape).reshape(x.shape)


def representable(name, k, v):
    """The nearest keys and values that the type holds exactly."""
    if name not in TYPES:
        return (x.astype({"bf16": "bfloat16"}.get(name, name)).astype(np.float32) for x in (k, v))
    pairs = zip((k, v), TYPES[name], strict=True)
    return (rotate(np.multiply(*stored(x, *how)), how[1]).astype(np.float32) for x, how in pairs)
