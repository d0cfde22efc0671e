"""`engine.activations`, and what rounding the inputs of FP8 weights costs."""

import json

import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.platform.device import find_device
from jaxinfer.quant import Float8
from jaxinfer.quant.float8 import round_inputs
from jaxinfer.runtime.planner import make_plan
from tests.conftest import SMOLLM
from tests.support.backends import Rounding
from tests.support.oracle import kl_divergence, load_oracle, oracle_logits


@pytest.fixture
def rounding(monkeypatch):
    monkeypatch.setattr("jaxinfer.loader.planning.select_backend", lambda *_, **__: Rounding())


def test_inputs_are_rounded_as_torch_rounds_them():
    x = np.random.default_rng(0).standard_normal((5, 512), np.float32)
    x *= np.float32([[1e-6], [1], [1e6], [3], [0]])
    codes, scales = map(np.asarray, round_inputs(x))
    np.testing.assert_allclose(scales[:4], np.abs(x[:4]).max(1, keepdims=True) / 448, rtol=2e-7)
    theirs = torch.tensor(x / scales).to(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(codes.astype(np.float32), theirs)
    assert not theirs[4].any()


@pytest.mark.parametrize(
    ("asked", "kinds"), [("auto", "q"), ("fp8", "q k v o gate up down"), ("16-bit", "")]
)
def test_the_setting_decides_the_formats_of_a_plan(tiny, asked, kinds):
    bundle = random_bundle("tiny", json.loads((tiny / "config.json").read_text()), "fp8")
    declaring = (n for n in bundle.tensors if any(s in n for s in ("q_proj.w", "head", "embed")))
    bundle = bundle.relabelled(dict.fromkeys(declaring, Float8(fp8_inputs=True)))
    plan = make_plan(
        bundle, Engine(activations=asked), find_device(0), select=lambda *_: Rounding()
    )
    formats = {name: format for name, (format, _) in plan.sharding.shapes.items()}
    rounded = {n.split(".")[-2] for n, f in formats.items() if getattr(f, "fp8_inputs", False)}
    assert rounded == {f"{kind}_proj" for kind in kinds.split()}
    assert {name: tensor.format for name, tensor in plan.sharding.read(0)} == formats


def test_fp8_activations_need_fp8_weights(tiny):
    with pytest.raises(jaxinfer.Error, match=r"engine.activations.*tiny have no FP8 weights"):
        jaxinfer.load(tiny, engine={"activations": "fp8"})


@pytest.mark.exhaustive
def test_rounding_at_most_doubles_the_kl_of_fp8_weights(smollm, shakespeare, request):
    expected = oracle_logits(load_oracle(smollm), shakespeare)

    def loss(activations):
        engine = {"precision": "exact", "max_context": 320, "max_concurrency": 1}
        engine["activations"] = activations
        with jaxinfer.load(SMOLLM, model={"quantize": "fp8"}, engine=engine) as llm:
            divergence = kl_divergence(expected, llm.logits(shakespeare))
        print(f"{activations}: KL mean {divergence.mean():.2e}, worst {divergence.max():.2e}")
        return divergence.mean()

    weights_alone = loss("16-bit")
    request.getfixturevalue("rounding")
    assert 1.1 * weights_alone < loss("fp8") <= 2 * weights_alone
