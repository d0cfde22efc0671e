import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import serialize

from jaxinfer.sampling.logits import rank


@pytest.mark.parametrize("vocabulary", [40, 2048, 2049, 50_257])
def test_the_likeliest_are_those_of_a_stable_sort(vocabulary):
    random = np.random.default_rng(0)
    logits = random.normal(size=(4, vocabulary)).astype(np.float32)
    logits[1] = np.abs(logits[1].round())  # ties
    logits[2, :-3] = -np.inf  # as under a mask
    logits[3] = np.sort(logits[3])  # all in the last blocks
    _, logprobs, ids, total = rank(logits, np.zeros(4, np.int32))
    expected = np.argsort(-logits, kind="stable")[:, :32]
    assert (ids == expected).all()
    assert (logprobs == np.take_along_axis(logits, expected, 1) - total[:, None]).all()


@pytest.mark.parametrize("vocabulary", [40, 51_865])
def test_it_can_be_stored_after_it_has_run(vocabulary):
    """A second model of the same vocabulary gets the first one's executable from JAX."""
    given = np.zeros((1, vocabulary), np.float32), np.zeros(1, np.int32)
    program = jax.jit(rank).lower(*given).compile()
    jax.block_until_ready(program(*given))
    assert serialize(program)[0]
