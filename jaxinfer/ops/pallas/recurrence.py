"""Bringing a batch into the shapes that the delta rule's kernels take."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.backend import DeltaHeads, Pages, StatePlace
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.reference_recurrence import Chunks
from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.pallas_kernels import delta_rule as kernels
from jaxinfer.pallas_kernels.architecture import Architecture
from jaxinfer.pallas_kernels.delta_rule import CHUNK, DIMS, STRIP, Sizes, States
from jaxinfer.pallas_kernels.fields import LANES

_FEW_TOKENS = CHUNK // 2  # of a row, which would leave its chunk mostly empty


def why_not(heads: DeltaHeads, page_floats: int) -> str | None:
    if heads.key_dim not in DIMS or heads.value_dim not in DIMS:
        return f"the kernel takes values and keys of 64 or 128, not {heads[2:4]}"
    if page_floats % (STRIP * heads.key_dim):
        return "a page of this model's KV is too small for a strip of its state"
    return None


@partial(jax.jit, static_argnames=("gpu", "heads", "epsilon"))
def delta_rule(
    gpu: Architecture,
    qkv: Array,
    log_decay: Array,
    beta: Array,
    heads: DeltaHeads,
    kv_cache: Array,
    pages: Pages,
    place: StatePlace,
    norm: Array | None,
    epsilon: float,
) -> tuple[Array, Array]:
    tokens, rows = len(qkv), len(pages.lengths)
    sizes = Sizes(*heads[:4], place.page_floats // (STRIP * heads.key_dim), heads.corrects)
    words, first_page = (
        kv_cache.reshape(len(kv_cache), -1, STRIP, LANES),
        jnp.array([place.first_page]),
    )
    states = States(words, pages.table, first_page, pages.starts, pages.lengths, pages.trials)

    def by_token(states: States, longest: int) -> tuple[Array, Array]:
        x = jnp.hstack([qkv, log_decay.reshape(tokens, -1), beta])  # as the convolution wrote them
        decays = heads.key_dim if heads.decays_by_channel else 1
        return kernels.token_by_token(sizes, states, longest, x, decays, norm, epsilon)

    def by_chunk(states: States, least: int) -> tuple[Array, Array]:
        tiles = TokenTiles.cut(pages.starts, tokens, CHUNK, least)
        c = Chunks.of(qkv, log_decay, beta, tiles, heads, kernels.invert)
        probes = jnp.concatenate([c.erasing, c.queries, c.keys], axis=2)
        given = c.values.mT, probes, c.mixing, c.kept
        out, words = kernels.chunk_by_chunk(gpu, sizes, states, tiles.starts, *given)
        out = tiles.join(out.transpose(0, 3, 1, 2))
        return out if norm is None else Reference().rms_norm(
            out, norm, epsilon, pages.starts[-1]
        ), words

    if tokens <= rows + CHUNK:  # as in decoding, and in verifying drafts
        out, words = by_token(states, tokens)
    elif rows <= tokens // CHUNK:
        out, words = by_chunk(states, 1)
    else:  # many rows may decode beside a prompt, and each would take a chunk
        few, words = by_token(states, _FEW_TOKENS)
        out, words = by_chunk(states._replace(kv_cache=words), _FEW_TOKENS + 1)
        has_few = jnp.diff(pages.starts)[pages.rows_of(jnp.arange(tokens))] <= _FEW_TOKENS
        out = jnp.where(has_few[:, None, None], few, out)
    return out, words.reshape(kv_cache.shape)
