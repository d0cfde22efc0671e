"""A module that does not say how it is sharded is refused, on any number of ranks."""

import msgspec
import pytest
from flax import nnx

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.layers.basic import Linear, RMSNorm
from jaxinfer.layers.sharding import Replicated, Sharded
from jaxinfer.layers.weights import declare
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.family import LanguageModel
from jaxinfer.models.registry import TOWERS, find_family
from jaxinfer.models.silero import Silero
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.planner import make_plan
from jaxinfer.runtime.sharding import check_sharding
from tests.checkpoint.test_stored_names import STORED

HIDDEN = "hidden", 32
WEIGHTS = {
    "a weight": lambda: declare(HIDDEN),
    "a linear map": lambda: Linear(HIDDEN, HIDDEN),
    "a list of those": lambda: nnx.List([Linear(HIDDEN, HIDDEN)]),
}


class Silent(nnx.Module):
    def __init__(self, part):
        self.part = part


class Whole(Silent, Replicated):
    pass


class Cut(Silent, Sharded):
    def shard(self, sharder):
        return {}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_a_module_with_weights_must_say(weights):
    for network in (Silent(weights()), Silent(Silent(weights())), Whole(Silent(weights()))):
        with pytest.raises(TypeError, match="Silent has weights, so it must be Sharded or Repl"):
            check_sharding(network)
    for part in (Whole(weights()), Cut(weights()), Cut(Silent(weights())), RMSNorm(HIDDEN, 1e-6)):
        check_sharding(Silent(part))


def test_a_sharded_module_needs_its_method():
    class Misspelt(Silent, Sharded):
        def divide(self, sharder):
            return {}

    with pytest.raises(TypeError, match=r"abstract.*shard"):
        Misspelt(declare(HIDDEN))


def test_a_model_with_such_a_layer_does_not_load_even_on_one_device(monkeypatch):
    monkeypatch.setattr(Decoder, "mixer", lambda *_: Silent(Linear(HIDDEN, HIDDEN)))
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    bundle = random_bundle("new", {"model_type": "llama", "num_attention_heads": 2, **sizes})
    with pytest.raises(TypeError, match="Silent has weights"):
        make_plan(bundle, Engine(), find_device(Engine().device))


def test_all_released_networks_say():
    networks = [Silero()]
    for stored in STORED["networks"]:
        if kind := TOWERS.get(stored.get("tower")):
            networks.append(kind.model_type(msgspec.convert(stored["config"], kind.config_type)))
        else:
            networks.append(find_family(stored["family"]).network(stored["config"]))
    networks += filter(None, [n.predictor() for n in networks if isinstance(n, LanguageModel)])
    for network in networks:
        check_sharding(network)
