"""A model of real shapes and random values, for benchmarks."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint import Bundle, ModelInfo, TensorInfo
from jaxinfer.converters.matching import declared_shapes, family_and_config
from jaxinfer.quant import Floats, Tensor

_POOL = 4_194_301  # a prime, so that rows do not repeat


def random_bundle(name: str, config_json: dict[str, Any]) -> Bundle:
    family, config = family_and_config(config_json)
    shapes = declared_shapes(family, config)

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        # Drawing billions of numbers would take minutes, so matrices repeat one pool.
        random = np.random.default_rng(0)
        pool = (0.02 * random.standard_normal(_POOL, np.float32)).astype(jnp.bfloat16)
        for weight, shape in shapes.items():
            if len(shape) == 1 and weight.endswith(".weight"):
                yield weight, Tensor.of_floats(np.ones(shape, jnp.bfloat16))
            else:
                values = np.resize(np.roll(pool, random.integers(_POOL)), shape)
                yield weight, Tensor.of_floats(values)

    tensors = {weight: TensorInfo(Floats("bfloat16"), shape) for weight, shape in shapes.items()}
    return Bundle(ModelInfo(name, family.name, config), tensors, read_tensors)
