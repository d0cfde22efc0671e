"""The plan for an encoder-decoder's encoder: the lengths of source that it is compiled for."""

from dataclasses import dataclass

from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.looking import Looking
from jaxinfer.models import LanguageModel
from jaxinfer.models.encoder_decoder import EncoderDecoder
from jaxinfer.quant.kv import PAGE_TOKENS


@dataclass(frozen=True)
class Reading:
    model: EncoderDecoder
    layout: CacheLayout  # of the keys and values of one layer
    buckets: tuple[int, ...]  # in tokens

    @staticmethod
    def of(model: LanguageModel, context: int, *, is_cpu: bool, is_exact: bool) -> "Reading | None":
        if not isinstance(model, EncoderDecoder):
            return None
        kv = model.encoder.layers[0].self_attn.cache
        layout = Looking.layout(kv, is_cpu=is_cpu, is_exact=is_exact)
        return Reading(model, layout, model.source_buckets(context, 4 if is_cpu else 2))

    @property
    def most(self) -> int:
        return self.buckets[-1]

    @property
    def pages(self) -> int:
        return -(-self.most // PAGE_TOKENS)
