"""Products in plain JAX. Packed weights are widened for each, and only so many at once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.ops.tiles import TokenTiles
from jaxinfer.quant import Tensor

WIDENED_ON_CPU, WIDENED_ON_GPU = 2**22, 2**27  # weights at once. Only a GPU pays for each launch

times = partial(jnp.einsum, "ti,oi->to", precision="highest", preferred_element_type="float32")


def joined_products(multiply: Callable[[Array], Array], weights: Sequence[Tensor]) -> list[Array]:
    """Of float matrices, with one product for all that lie in one array."""
    arrays = {id(array): array for array in (weight.parts["operand"] for weight in weights)}
    products = {key: multiply(array) for key, array in arrays.items()}
    return [
        products[id(w.parts["operand"])][:, w.first_row : w.first_row + w.shape[0]] for w in weights
    ]


@partial(jax.jit, static_argnames="most")
def widened_products(x: Array, weights: list[Tensor], most: int) -> list[Array]:
    """With one product for all, if they are no more than `most` weights."""
    heights = [weight.shape[0] for weight in weights]
    if sum(heights) * x.shape[1] > most:
        return [_by_slabs(x, weight, most) for weight in weights]
    weights, zero = lax.optimization_barrier((x, weights))[1], after(x, 0)
    wide = jnp.concatenate([(weight.decode() + zero).astype(x.dtype) for weight in weights])
    return jnp.split(times(x, wide), list(accumulate(heights[:-1])), axis=1)


def after(x: Array, number: float) -> Array:
    """What is made from it waits for x. Otherwise XLA makes every layer's before the first runs."""

    def with_no_barrier(x: Array) -> Array:  # as a CPU heeds none
        return jnp.float32(number) + (x.ravel()[0].astype("float32").view("uint32") >> 31 >> 1)

    return lax.platform_dependent(
        x,
        cpu=with_no_barrier,
        default=lambda x: lax.optimization_barrier((x, jnp.float32(number)))[1],
    )


def _by_slabs(x: Array, weight: Tensor, most: int) -> Array:
    rows, columns = weight.shape
    slabs = -(-rows // max(1, most // columns))
    height = -(-rows // slabs)

    def add_slab(index: Array, out: Array) -> Array:
        start = jnp.minimum(index * height, rows - height)  # the last one overlaps its neighbour
        return lax.dynamic_update_slice_in_dim(out, _of_rows(x, weight, start, height), start, 1)

    return lax.fori_loop(0, slabs, add_slab, _unset(x, rows))


@jax.jit
def grouped_product(x: Array, stack: Tensor, tiles: TokenTiles) -> Array:
    """Each tile of x [tiles, height, inputs] by its own expert."""
    rows = stack.shape[1]

    def add_tile(tile: Array, out: Array) -> Array:
        return out.at[tile].set(_of_rows(x[tile], stack, tiles.run[tile] * rows, rows))

    return lax.fori_loop(0, tiles.starts[-1], add_tile, _unset(x, rows))


def _of_rows(x: Array, weight: Tensor, start: Array, height: int) -> Array:
    parts = {name: lax.dynamic_slice_in_dim(p, start, height) for name, p in weight.parts.items()}
    wide = parts["operand"] if "operand" in parts else weight.format.decode(parts)
    return times(x, wide.astype(x.dtype))


def _unset(x: Array, outputs: int) -> Array:
    """It depends on x, or XLA would make every layer's before the first layer runs."""
    return jnp.broadcast_to(x[..., :1], (*x.shape[:-1], outputs)).astype("float32")
