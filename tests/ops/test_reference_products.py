import numpy as np
import pytest

from jaxinfer.ops.reference_products import widened_products
from jaxinfer.quant import NVFP4
from tests.support.matrices import random_matrix


@pytest.mark.parametrize("most", [64, 64 * 5, 2**20], ids=["rows", "slabs", "joined"])
def test_however_many_weights_are_widened_at_once(most):
    random, format = np.random.default_rng(0), NVFP4()
    weights, exact = zip(*(random_matrix(format, (rows, 64)) for rows in (13, 8)), strict=True)
    x = random.standard_normal((3, 64), np.float32)
    for product, values in zip(widened_products(x, [*weights], most), exact, strict=True):
        np.testing.assert_allclose(product, x @ values.T, rtol=1e-4, atol=1e-4)
