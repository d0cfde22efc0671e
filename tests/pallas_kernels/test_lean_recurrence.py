"""The launches of a gated delta net between its products, as XLA compiles them for an H100."""

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct

from jaxinfer.ops import DeltaHeads, Pages, StatePlace
from tests.support.h100 import dump_for_h100
from tests.support.thunks import needs_cuda_plugin

pytestmark = needs_cuda_plugin

HEADS, CHANNELS, TAPS, PAGE_FLOATS = DeltaHeads(16, 32, 128, 128), 8192, 4, 32768  # Qwen3.6-35B-A3B
ARENA = ShapeDtypeStruct((40_000, 2, 2, 64, 256), "uint16")


@pytest.mark.parametrize(
    ("tokens", "rows", "most"),
    [(1, 1, 3), (80, 16, 3 + 1), (2048, 256, 22 + 9)],
    ids=["decode", "verify", "prefill"],
)
def test_the_mixer(capfd, tokens, rows, most):
    """The second term is for launches that only work on indices, which all layers share."""
    from jaxinfer.ops.pallas.backend import PallasKernels

    ops = PallasKernels()

    def mix(kv_cache, qkv, a, b, taps, norm, pages):
        x, place = (
            jnp.hstack([qkv, -jax.nn.softplus(a), jax.nn.sigmoid(b)]),
            StatePlace(0, PAGE_FLOATS),
        )
        x, kv_cache = ops.convolve(x, taps, None, True, CHANNELS, kv_cache, pages, place)
        inputs = jnp.split(x, [CHANNELS, CHANNELS + HEADS.values], axis=1)
        return ops.delta_rule(
            *inputs, HEADS, kv_cache, pages, StatePlace(1, PAGE_FLOATS), norm, 1e-6
        )

    inputs = [ShapeDtypeStruct((tokens, n), "f") for n in (CHANNELS, HEADS.values, HEADS.values)]
    pages = Pages(*(ShapeDtypeStruct(s, "i") for s in [(rows + 1,), (rows,), (rows, 17), (rows,)]))
    weights = [ShapeDtypeStruct((n,), "f") for n in (TAPS * CHANNELS, HEADS.value_dim)]
    dump = dump_for_h100(capfd, mix, ARENA, *inputs, *weights, pages, donate=0)
    assert dump.launches <= most
    assert "kWhile" not in dump.kinds
    assert dump.program.memory_analysis().temp_size_in_bytes < 2**18 * (
        1 + tokens
    )  # no KV array's copy
