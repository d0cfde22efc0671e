"""Bringing the experts that a step has chosen from the host's memory to the device's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.quant import Tensor


def fetch(
    ids: Array, stacks: Sequence[Tensor], biases: Sequence[Array], count: Array
) -> tuple[Array, list[Tensor], list[Array]]:
    """The same with each chosen expert once and no other, as for `mix_experts`."""
    experts = stacks[0].shape[0]
    parts = jax.device_put([stack.parts for stack in stacks], jax.memory.Space.Host)
    slots, ids = (
        min(ids.size, experts),
        jnp.where(jnp.arange(len(ids))[:, None] < count, ids, experts),
    )
    is_chosen = jnp.zeros(experts, bool).at[ids].set(True, mode="drop")
    (chosen,) = jnp.nonzero(is_chosen, size=slots)

    def copy(slot: Array, held: Any) -> Any:
        def one(there: Array, here: Array) -> Array:
            size = len(here) // slots
            start = chosen[slot] * size
            piece = lax.dynamic_slice_in_dim(there, start, size, allow_negative_indices=False)
            piece = jax.device_put(piece, jax.memory.Space.Device)
            return lax.dynamic_update_slice_in_dim(here, piece, slot * size, 0)

        return jax.tree.map(one, parts, held)

    def room(there: Array) -> Array:
        # It depends on the ids, or XLA would make every layer's before the first layer runs.
        return jnp.full(
            (len(there) // experts * slots, *there.shape[1:]), ids.min() < 0, there.dtype
        )

    held = lax.fori_loop(0, is_chosen.sum(), copy, jax.tree.map(room, parts))
    places = jnp.append(jnp.cumsum(is_chosen) - 1, slots)[ids]
    pairs = zip(stacks, held, strict=True)
    shorter = [replace(stack, shape=(slots, *stack.shape[1:]), parts=its) for stack, its in pairs]
    return places, shorter, [jnp.asarray(x).reshape(experts, -1)[chosen].ravel() for x in biases]
