"""Ministral 3: Mistral, with queries that grow with their position. `mistral3` adds a vision tower
to that, or to a plain Mistral."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles
from jaxinfer.models import llama, mistral
from jaxinfer.models.decoder import Decoder, DecoderConfig, Size
from jaxinfer.models.family import Family
from jaxinfer.ops import Input


class MinistralConfig(DecoderConfig, frozen=True, kw_only=True):
    query_growth: float
    query_period: Size  # tokens, for which their size stays the same


class GrowingAttention(Attention):
    growth: float
    period: int

    def _mix(
        self, x: Input, qkv: list[Array], angles: Angles | None, step: ForwardContext
    ) -> Input:
        q, *kv = qkv
        _, positions = step.cache.pages[0].positions(len(q))
        gains = 1 + self.growth * jnp.log1p(jnp.maximum(positions, 0) // self.period)
        return super()._mix(x, [q * gains[:, None], *kv], angles, step)


class Ministral(Decoder):
    config: MinistralConfig

    def mixer(self, layer: int) -> nnx.Module:
        if not self.config.query_growth:
            return super().mixer(layer)
        attention = self.attention(layer, GrowingAttention)
        attention.growth, attention.period = self.config.query_growth, self.config.query_period
        return attention


_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    usual = {
        "sliding_window": None,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _ROPE,
    }
    fields = mistral.read_config(usual | {"max_position_embeddings": 262_144} | config)
    return fields | {
        "query_growth": fields["rope"].get("llama_4_scaling_beta", 0.0),
        "query_period": fields["rope"]["original_max_position_embeddings"],
    }


def _read_text_config(config: dict[str, Any]) -> dict[str, Any]:
    if (kind := config["model_type"]) not in ("mistral", "mistral3", "ministral3"):
        raise ValueError(f"a text model of type {kind!r} is not supported")
    if kind == "ministral3":
        return read_config(config)
    return mistral.read_config(config) | {"query_growth": 0.0, "query_period": 1}


FAMILY: Family = replace(
    llama.FAMILY,
    name="ministral3",
    config_type=MinistralConfig,
    model_type=Ministral,
    read_config=read_config,
)
WITH_TOWER: Family = replace(
    FAMILY, name="mistral3", read_config=_read_text_config, tower="pixtral"
)
