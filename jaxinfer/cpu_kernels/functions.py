"""The exponential and the activations, for scalars and vectors alike."""

import math

import numpy as np

from jaxinfer.cpu_kernels.language import Value, where


def exp(x: Value) -> Value:
    """Within 2 ulp. It is 0 below -87, and stops growing at 88."""
    bounded = x.clip(-87, 88)
    n = (bounded * math.log2(math.e)).rint()
    rest = bounded - n * 0.693359375 + n * 2.12194440e-4  # ln 2, in a short part and the remainder
    series = rest * (1 / math.factorial(7)) + 1 / math.factorial(6)
    for power in reversed(range(6)):
        series = series * rest + 1 / math.factorial(power)
    return where(x < -87, 0.0, series * (n + 127 << 23).view(np.float32))


def activate(name: str, x: Value) -> Value:
    if name == "sigmoid":
        return 1 / (1 + exp(-x))
    if name == "relu":
        return where(x < 0, 0.0, x)
    # GELU's tanh form, as (1 + tanh(y)) / 2 is sigmoid(2y).
    y = {"silu": x, "quick_gelu": 1.702 * x, "gelu": 1.5957691216 * (x + 0.044715 * x * x * x)}[
        name
    ]
    return x / (1 + exp(-y))


def exact_gelu(x: Value) -> Value:
    """By formula 7.1.26 of Abramowitz and Stegun, whose erfc is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * abs(x))
    series = t * (1.061405429 / 2) - 1.453152027 / 2
    for coefficient in (1.421413741, -0.284496736, 0.254829592):
        series = t * series + coefficient / 2
    tail = t * series * exp(x * x * -0.5)
    return x * where(x < 0, tail, 1 - tail)
