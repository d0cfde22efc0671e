"""Each KV type on the real SmolLM2, with all else in float32."""

import pytest

import jaxinfer
from tests.conftest import SMOLLM
from tests.support.oracle import kl_divergence

LIMITS = {"int8": 4e-4, "fp8": 5e-3, "k8v4": 1.3e-2, "nvfp4": 8e-2}


@pytest.mark.exhaustive(when=lambda kernels: kernels == "reference")
@pytest.mark.parametrize(
    ("name", "kernels"), [*((n, "cpu") for n in LIMITS), ("k8v4", "reference")]
)
def test_a_kv_type_stays_within_its_kl_limit(smollm_logits, shakespeare, name, kernels):
    engine = {"precision": "exact", "kv_dtype": name, "kernels": kernels, "max_context": 320}
    with jaxinfer.load(SMOLLM, engine=engine | {"prefill_chunk": 128}) as llm:
        divergence = kl_divergence(smollm_logits, llm.logits(shakespeare))
    print(f"KL: mean {divergence.mean():.2e}, worst {divergence.max():.2e}")
    assert 0 < divergence.mean() <= LIMITS[name]
    assert LIMITS[name] > 6e-3 or divergence.max() <= 0.1


def test_a_head_size_that_cannot_be_rotated_is_refused(tiny):
    with pytest.raises(jaxinfer.Error, match=r"power of two and at least 32, and tiny has 16"):
        jaxinfer.load(tiny, engine={"kv_dtype": "int8"})
