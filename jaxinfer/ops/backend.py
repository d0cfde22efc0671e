"""What every back end provides.

Activations are float32, with the tokens of all sequences along their first axis. `count` says how
many of those tokens are real. Results for the padding after them are unspecified.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jax import Array, ShapeDtypeStruct

from jaxinfer.ops.store import Shapes, Store
from jaxinfer.quant import Tensor
from jaxinfer.quant.kv import KVFormat


class Pages(NamedTuple):
    """The tokens of each sequence (a row), and where its context is. Rows may be empty."""

    starts: Array  # [rows + 1] row i owns tokens starts[i] up to starts[i + 1]
    lengths: Array  # [rows] context lengths, those tokens included
    table: Array  # [rows, pages] the block of the arena that holds each page

    def rows_of(self, tokens: Array) -> Array:
        """Padding belongs to the last row."""
        return (tokens[:, None] >= self.starts[None, 1:-1]).sum(axis=1)


class Attending(NamedTuple):
    format: KVFormat
    scale: float
    window: int | None = None  # a query sees this many tokens, itself included
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    slot: int = 0  # which of the stacked arenas


class Normed(NamedTuple):
    """`rms_norm` of these, left for `project` to work out, which saves a call."""

    x: Array
    weight: Array
    epsilon: float


class Gated(NamedTuple):
    """`silu(gate) * up`, likewise."""

    gate: Array
    up: Array


Input = Array | Normed | Gated


class Backend(Protocol):
    """`repr` must cover all that changes the compiled code, as it keys the executable cache."""

    @property
    def stacks_arenas(self) -> bool:
        """Whether `attend` takes all arenas as one array, which is cheaper to hand to a program."""

    def describe(self) -> str: ...

    def store(self, shapes: Shapes) -> Store:
        """A place for weights of those formats and shapes."""

    def reserve(self, arenas: Sequence[ShapeDtypeStruct]) -> list[Array]:
        """Arrays with unspecified contents."""

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        """The rows of `table` that `ids` name."""

    def project(
        self, x: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None] = ()
    ) -> list[Array]:
        """`x @ weight.T + bias` for each of the weights."""

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        """Normalizes the last axis."""

    def rotate(self, xs: Sequence[Array], cos: Array, sin: Array, count: Array) -> list[Array]:
        """Turns the pairs (i, i + half) of [tokens, heads, 2 * half] by angles [tokens, half]."""

    def attend(
        self, q: Array, k: Array, v: Array, arena: Array, pages: Pages, how: Attending
    ) -> tuple[Array, Array]:
        """Stores k and v, and attends causally over each row's pages. Gives the result and arena.

        q is [tokens, heads, dim], and k and v are [tokens, kv_heads, dim]. Slots that were never
        written may hold anything.
        """

    def draw(self, logits: Array, draws: Array, *, greedy: bool) -> Array:
        """A token for each row, by a table of `Draw`s. If `greedy`, none has a temperature."""
