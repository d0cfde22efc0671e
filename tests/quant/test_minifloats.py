import jax.numpy as jnp
import numpy as np

from jaxinfer.quant.minifloats import E4M3, E4M3_BY_BITS


def test_e4m3_by_bits_is_that_of_ml_dtypes():
    codes = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)
    values = np.sort(E4M3.widen(codes))
    np.testing.assert_array_equal(E4M3_BY_BITS.widen(jnp.asarray(codes)), E4M3.widen(codes))
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    given = np.concatenate([values, ties, *near, np.float32([449, -1e9, np.inf, np.nan])])
    np.testing.assert_array_equal(E4M3_BY_BITS.narrow(jnp.asarray(given)), E4M3.narrow(given))
