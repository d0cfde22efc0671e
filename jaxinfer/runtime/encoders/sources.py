"""An encoder-decoder's encoder, which stores every layer's keys and values for a source."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.layers.encoder_context import EncoderContext
from jaxinfer.layers.forward_context import Cache, ForwardContext, LayerContext
from jaxinfer.models.encoder_decoder import EncoderDecoder
from jaxinfer.models.family import LanguageModel
from jaxinfer.ops import Pages
from jaxinfer.quant.kv import PAGE_TOKENS
from jaxinfer.runtime.chunks import Chunk
from jaxinfer.runtime.encoders.runner import EncoderPlan, EncoderRunner
from jaxinfer.runtime.kv_plan import KVCachePlan
from jaxinfer.runtime.network_plan import NetworkPlan


@dataclass(frozen=True, kw_only=True)
class SourcePlan(EncoderPlan[EncoderDecoder]):
    @staticmethod
    def of(
        model: LanguageModel, context: int, *, is_cpu: bool, is_exact: bool
    ) -> "SourcePlan | None":
        if not isinstance(model, EncoderDecoder):
            return None
        kv = model.encoder.layers[0].self_attn.cache
        layout = EncoderContext.layout(kv, is_cpu=is_cpu, is_exact=is_exact)
        lengths = model.source_buckets(context, 4 if is_cpu else 2)
        return SourcePlan(network=model, lengths=lengths, layout=layout)

    @property
    def pages(self) -> int:
        return -(-self.longest // PAGE_TOKENS)


class SourceRunner(EncoderRunner[NetworkPlan, SourcePlan]):
    """Its inputs are the KV arrays, a source's values, their length in tokens, and its blocks."""

    name, donates = "the encoder", True

    def __init__(self, plan: NetworkPlan, encoder: SourcePlan, kv: KVCachePlan) -> None:
        super().__init__(plan, encoder)
        self._kv = kv

    def trace(self, network: EncoderDecoder, length: int, *inputs: Any) -> list[Array]:
        (kv_caches, values, count, table), plan, layout = inputs, self.plan, self.encoder.layout
        assert layout
        context = EncoderContext.over(
            length, LayerContext(plan.ops, count, ranks=plan.ranks), layout
        )
        pages = Pages(jnp.stack([0 * count, count]), count[None], table[None])
        cache = Cache(self._kv.layout, list(kv_caches), [pages])
        network.store_kv(network.encode(values, context), ForwardContext(plan.ops, count, cache))
        return cache.kv_caches

    def blank_inputs(self, rows: int, length: int) -> tuple[Any, ...]:
        values, table = self.encoder.network.empty_source(length), self._empty_table()
        return self._kv.arrays, values, np.int32(0), table

    def encode(self, weights: list[Array], kv_caches: list[Array], chunk: Chunk) -> list[Array]:
        assert chunk.source
        size, values, _ = chunk.source
        assert values is not None
        length = self.encoder.length_for(size)
        padded, table = self.encoder.network.empty_source(length), self._empty_table()
        padded[: len(values)], table[: len(chunk.blocks[-1])] = values, chunk.blocks[-1]
        return self.program(1, length)(weights, kv_caches, padded, np.int32(size), table)

    def _empty_table(self) -> Any:
        return np.zeros(self.encoder.pages, np.int32)
