"""BART and Marian: text to text, with each norm after its sum."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxinfer.layers.basic import Embedding, LayerNorm
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare
from jaxinfer.models.encoder_decoder import (
    EPSILON,
    Encoder,
    EncoderDecoder,
    EncoderDecoderConfig,
    block_names,
    blocks,
    common_fields,
)
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task

_UNUSED_POSITIONS = 2  # at the start of BART's tables


class BartConfig(EncoderDecoderConfig, frozen=True):
    scale_embedding: bool
    learns_positions: bool
    stored_positions: tuple[bool, bool] = (
        False,
        False,
    )  # by the encoder and the decoder of a Marian


class LearnedPositions(nnx.Module):
    def __init__(self, c: BartConfig) -> None:
        rows = "positions", c.max_position_embeddings + _UNUSED_POSITIONS
        self.table, self.norm = Embedding(c.hidden, rows), LayerNorm(c.hidden, EPSILON)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> Array:
        return self.norm(x + self.table.lookup(positions + _UNUSED_POSITIONS, step))


class SinusoidalPositions(nnx.Module):
    def __init__(self, c: BartConfig) -> None:
        self.rows, self.width = c.max_position_embeddings, c.hidden_size

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> Array:
        angles = np.arange(self.rows)[:, None] / 1e4 ** (np.arange(0, self.width, 2) / self.width)
        table = np.hstack([np.sin(angles), np.cos(angles)])[:, : self.width]
        return x + jnp.asarray(table, jnp.float32)[positions]


class StoredPositions(nnx.Module):
    """Sinusoids, unless training has changed them."""

    def __init__(self, c: BartConfig) -> None:
        self.table = Embedding(c.hidden, ("positions", c.max_position_embeddings))

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> Array:
        return x + self.table.lookup(positions, step)


class Bart(EncoderDecoder, Replicated):
    def __init__(self, c: BartConfig) -> None:
        super().__init__(c, blocks(c, norms_first=False, causal=True))
        self.scale = c.hidden_size**0.5 if c.scale_embedding else 1.0
        self.encoder = Encoder(blocks(c, norms_first=False, causal=False))
        self.source_positions, self.positions = (
            LearnedPositions(c)
            if c.learns_positions
            else StoredPositions(c)
            if is_stored
            else SinusoidalPositions(c)
            for is_stored in c.stored_positions
        )
        self.final_logits_bias = declare(("kernel", c.vocab_size))

    def embed(self, ids: Array, step: ForwardContext) -> Array:
        return self.scale * super().embed(ids, step)

    def encode(self, values: Array, step: ForwardContext) -> Array:
        x = self.source_positions(self.embed(values, step), jnp.arange(len(values)), step)
        return self.encoder.through(x, step)

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        return self.through(self.positions(x, positions[0], step), step)

    def logits(self, hidden: Array, step: ForwardContext) -> Array:
        return self.head(hidden, step) + self.final_logits_bias.get_value()


def _fields(config: dict[str, Any], *, learns_positions: bool) -> dict[str, Any]:
    if not config.get("share_encoder_decoder_embeddings", True):
        raise ValueError("the encoder and the decoder must share their embeddings")
    positions = config.get("max_position_embeddings", 1024)
    return common_fields(config) | {
        "max_position_embeddings": positions,
        "max_source_positions": positions,
        "scale_embedding": config.get("scale_embedding", False),
        "learns_positions": learns_positions,
    }


def _read_marian_config(config: dict[str, Any]) -> dict[str, Any]:
    tables = [f"{side}coder.embed_positions.weight" for side in ("en", "de")]
    names = {name.removeprefix("model.") for name in config.get("tensor_names", ())}
    stored = [table in names for table in tables]
    return _fields(config, learns_positions=False) | {"stored_positions": stored}


NAMES = Names(
    block_names()
    | {
        "embed_tokens": "model.shared",
        "source_positions.table": "model.encoder.embed_positions",
        "source_positions.norm": "model.encoder.layernorm_embedding",
        "positions.table": "model.decoder.embed_positions",
        "positions.norm": "model.decoder.layernorm_embedding",
        "final_logits_bias": "final_logits_bias",
        "lm_head": "lm_head",
    },
    prefix="model.",
    unused=r"coder\.version$",
    copies={f"model.{x}coder.embed_tokens.weight": "model.shared.weight" for x in ("en", "de")},
    zeros=("final_logits_bias",),
)

FAMILY: Family = Family(
    "bart", BartConfig, Bart, lambda c: _fields(c, learns_positions=True), NAMES, task=Task.SEQ2SEQ
)
MARIAN: Family = Family("marian", BartConfig, Bart, _read_marian_config, NAMES, task=Task.SEQ2SEQ)
