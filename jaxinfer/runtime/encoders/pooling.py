"""The plan and the programs of a model that pools. A bucket is a number of tokens, of any texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError
from jaxinfer.layers.basic import caches_of
from jaxinfer.layers.cache import CacheLayout, PagedKV
from jaxinfer.layers.pooling import Pooling
from jaxinfer.layers.texts_context import TextsContext, attention_params
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models.family import Network
from jaxinfer.models.registry import find_family
from jaxinfer.models.task import POOLING, pooling_use
from jaxinfer.ops import Needs, select_backend
from jaxinfer.ops.selection import NO_FAULTS, Faults
from jaxinfer.platform.device import Device
from jaxinfer.quant import Floats, Format
from jaxinfer.quant.kv import KV_FORMATS, PAGE_TOKENS
from jaxinfer.runtime.activations import with_activations
from jaxinfer.runtime.encoders.runner import EncoderPlan, EncoderRunner
from jaxinfer.runtime.network_plan import NetworkPlan
from jaxinfer.runtime.planner import plan_on_one_device
from jaxinfer.runtime.sharding import Sharding

# Of a step. On a CPU, the temporaries of a larger one would be mapped anew each time.
_FEWEST_TOKENS, _CPU_TOKENS, _GPU_TOKENS = 32, 512, 8192
_TOKENS_A_TEXT = 8  # a step of shorter ones is not full


class Text(NamedTuple):
    """Or a pair of them."""

    ids: Sequence[int]
    segments: Sequence[int] = ()
    skipped: int = 0  # how many of its first tokens are not pooled


@dataclass(frozen=True, kw_only=True)
class PoolingPlan(EncoderPlan[Network]):
    placement: NetworkPlan
    max_context: int  # of a text
    step_tokens: int  # unless one text has more

    @property
    def sharding(self) -> Sharding:
        return self.placement.sharding

    @property
    def pooling(self) -> Pooling:
        return self.network.pooler.config

    @property
    def workspace(self) -> int:
        """A generous estimate of a step's temporaries."""
        config, tokens = self.placement.bundle.info.config, max(self.lengths)
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        padding = self.rows_of(tokens)[0] * PAGE_TOKENS  # as attention gives each text whole pages
        return 4 * (tokens * (3 * inner + 8 * hidden) + 3 * padding * hidden)

    def rows_of(self, length: int) -> list[int]:
        return [min(length, self.step_tokens) // _TOKENS_A_TEXT]

    def bucket_for(self, texts: int, tokens: int) -> tuple[int, int]:
        length = self.length_for(max(tokens, texts * _TOKENS_A_TEXT))
        return self.rows_of(length)[0], length

    def describe(self) -> str:
        own, width = self.placement, self.network.pooler.width
        gives = {"embed": f"{width} dimensions", "rerank": "a score", "classify": f"{width} labels"}
        return (
            f"{own.bundle.info.name} on {own.device.name}, {own.ops.describe()}: "
            f"{format_bytes(own.weight_bytes)} of weights, "
            f"{gives[pooling_use(self.pooling.labels)]} from up to {self.max_context} tokens"
        )


def make_pooling_plan(
    bundle: Bundle, settings: Settings, device: Device, faults: Faults = NO_FAULTS
) -> PoolingPlan:
    engine, is_cpu = settings.engine, device.platform == "cpu"
    network = _network(bundle, settings)
    bundle = with_activations(bundle, declared_weights(network), engine)
    caches = cast(list[PagedKV], caches_of(network))
    format = KV_FORMATS["float32" if engine.precision == "exact" else "bf16"]
    attention = {(kv.head_dim, attention_params(kv, format, 1.0)) for kv in caches}
    formats: set[Format] = {its.format for its in bundle.tensors.values() if its.shape[1:]}
    ops = select_backend(engine, device, Needs(formats, attention), faults)
    if ops.prefers_bfloat16:
        bundle = _in_bfloat16(bundle, network)

    placement = plan_on_one_device(bundle, network, device, ops, engine.cuda_graph)
    if (size := placement.weight_bytes) > device.memory:
        raise ConfigError(
            f"{device.name} has too little memory for {format_bytes(size)} of weights"
        )
    context = _context(network, engine.max_context, bundle.info.name)
    step = engine.prefill_chunk or (_CPU_TOKENS if is_cpu else _GPU_TOKENS)
    growing = (_FEWEST_TOKENS * (4 if is_cpu else 2) ** power for power in range(24))
    return PoolingPlan(
        network=network,
        lengths=tuple(sorted({step, *(min(size, max(step, context)) for size in growing)})),
        layout=CacheLayout.of([replace(caches[0], window=None)], format, 0),
        placement=placement,
        max_context=context,
        step_tokens=step,
    )


def _network(bundle: Bundle, settings: Settings) -> Network:
    config, asked = bundle.info.config, settings.pooling
    own = dict(config.get(POOLING, {}))
    if asked.mode or asked.normalize is not None:
        if own.get("labels") or (asked.mode and len(own.get("modes", ())) > 1):
            raise ConfigError(
                f"{bundle.info.name} has a head of its own, so [pooling] cannot change that"
            )
        own |= {"modes": [asked.mode]} if asked.mode else {}
        own |= {} if asked.normalize is None else {"normalizes": asked.normalize}
    return find_family(bundle.info.family).network(config | {POOLING: own})


def _context(network: Any, asked: int | None, name: str) -> int:
    most = network.trained_context
    if (asked or 0) > most:
        raise ConfigError(
            f"engine.max_context is {asked}, but {name} has positions for {most} tokens"
        )
    return asked or min(most, network.pooler.config.longest or most)


def _in_bfloat16(bundle: Bundle, network: Network) -> Bundle:
    """The layers' matrices. Most embedders are published in float32, at half the speed."""
    return bundle.rounded(
        {
            name: Floats("bfloat16")
            for name, weight in declared_weights(network).items()
            if name.startswith("layers.")
            and weight.shape[1:]
            and isinstance(bundle.tensors[name].format, Floats)
        }
    )


class PoolingRunner(EncoderRunner[NetworkPlan, PoolingPlan]):
    name = "texts"

    def __init__(self, encoder: PoolingPlan) -> None:
        super().__init__(encoder.placement, encoder)

    @property
    def key(self) -> object:
        return self.encoder.layout, self.encoder.max_context, self.encoder.pooling

    def load(self) -> Self:
        self._weights = self.plan.load_weights()
        return self

    def step(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        """They must fit a bucket."""
        ends = np.cumsum([len(text.ids) for text in texts])
        rows, length = self.encoder.bucket_for(len(texts), ends[-1])
        (flat,) = self.blank_inputs(rows, length)
        ids, positions, segments, firsts, starts = _parts(flat, rows, length)
        starts[1:] = ends[-1]
        starts[1 : len(texts) + 1] = ends
        for row, (text, start, end) in enumerate(zip(texts, starts, ends, strict=False)):
            ids[start:end], positions[start:end] = text.ids, np.arange(end - start)
            segments[start : start + len(text.segments)] = text.segments
            firsts[row] = min(start + text.skipped, end - 1)
        return np.asarray(self.program(rows, length)(self._weights, flat))[: len(texts)]

    def trace(self, network: Network, length: int, *inputs: Any) -> Array:
        plan, (rows,) = self.encoder, self.encoder.rows_of(length)
        ids, positions, segments, firsts, starts = _parts(jnp.asarray(inputs[0]), rows, length)
        assert plan.layout
        step = TextsContext.over(starts, length, plan.max_context, self.plan.ops, plan.layout)
        return network.pooler(
            network.token_states(ids, positions, segments, step), starts, firsts, step
        )

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        """One array, since each costs a transfer."""
        return (np.zeros(3 * length + 2 * rows + 1, np.int32),)


def _parts(flat: Any, rows: int, length: int) -> list[Any]:
    edges = [0, length, 2 * length, 3 * length, 3 * length + rows, len(flat)]
    return [flat[start:end] for start, end in pairwise(edges)]
