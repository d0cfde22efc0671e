"""What every back end provides.

Activations are float32, with the tokens of all sequences along their first axis. `count` says how
many of those tokens are real. Results for the padding after them are unspecified.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxinfer.ops.store import Joins, Shapes, Stages, Store
from jaxinfer.quant import Format, Tensor
from jaxinfer.quant.kv import KVFormat


class Pages(NamedTuple):
    """The tokens of each sequence (a row), and where its context is. Rows may be empty."""

    starts: Array  # [rows + 1] row i owns tokens starts[i] up to starts[i + 1]
    lengths: Array  # [rows] context lengths, those tokens included
    table: Array  # [rows, pages] the block of the KV cache that holds each page
    is_trial: Array | None = None  # [rows] int32. Such a row leaves recurrent states as they were
    ahead: Array | None = None  # [tokens] how many that follow it each sees too, within a picture

    def rows_of(self, tokens: Array) -> Array:
        """Padding belongs to the last row."""
        return (tokens[:, None] >= self.starts[None, 1:-1]).sum(axis=1)

    def positions(self, tokens: int) -> tuple[Array, Array]:
        """Each token's row, and its place in that row's context."""
        each = jnp.arange(tokens)
        rows = self.rows_of(each)
        return rows, self.lengths[rows] - (self.starts[rows + 1] - each)

    @property
    def is_fresh(self) -> Array:
        """Whether each row begins at position 0."""
        return self.lengths == self.starts[1:] - self.starts[:-1]

    @property
    def trials(self) -> Array:
        return 0 * self.lengths if self.is_trial is None else self.is_trial


class AttentionParams(NamedTuple):
    format: KVFormat
    scale: float
    window: int | None = None  # a query sees this many tokens, itself included
    slot: int = 0  # which of the stacked KV caches
    causal: bool = True  # otherwise a query also sees the tokens of its row that follow it
    sparse: bool = False  # whether `sparse_attention` is what reads it
    ahead: int | None = None  # how many of those that follow it, if not all
    # If not 0, a token's key and value are the halves of one vector. Queries meet all of that, and
    # so many of its first numbers are summed.
    latent: int = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StatePlace:
    """A row's recurrent state runs on from page to page. It is zero at position 0."""

    first_page: Any  # which `jit` takes as data, so that all layers share one lowering
    page_floats: int = field(metadata={"static": True})
    slot: int = field(default=0, metadata={"static": True})  # which of the stacked KV caches


class DeltaHeads(NamedTuple):
    keys: int
    values: int  # neighbours share a head of queries and keys
    key_dim: int
    value_dim: int
    decays_by_channel: bool = False  # of a key, rather than by head
    corrects: bool = True  # otherwise a token only adds to the state, which is Mamba-2's rule

    @property
    def head_floats(self) -> int:
        return self.key_dim * self.value_dim


ADAPTER_HEADER = 32  # floats, which keep what follows on whole cache lines


class Adapters(NamedTuple):
    """Low-rank additions to linear maps. For each map, a slot of the LoRA pool has a header,
    then [rank, inputs], then [rank, outputs]. The header's first two floats sum to the rank that
    it uses, and past that are zeros."""

    pool: Array  # [slots, floats], of float32 or bfloat16
    slots: Array  # [tokens], -1 for none
    rank: int


class Normed(NamedTuple):
    """`rms_norm` of these, left for `project` to work out, which saves a call."""

    x: Array
    weight: Array
    epsilon: float
    plus: Array | None = None  # is added to x first

    @property
    def total(self) -> Array:
        return self.x if self.plus is None else self.x + self.plus


Activation = Literal["silu", "gelu", "quick_gelu", "sigmoid", "relu"]  # GELU in its tanh form
QUICK_GELU_GAIN = 1.702
ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(QUICK_GELU_GAIN * x),
    "sigmoid": jax.nn.sigmoid,
    "relu": lambda x: jnp.maximum(x, 0.0),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gated:
    """`activation(gate) * up`, likewise."""

    gate: Array
    up: Array
    activation: Activation = field(default="silu", metadata={"static": True})


class Deferred:
    """A result whose last step a back end has left for its own `project` or `evaluate`."""


Input = Array | Normed | Gated | Deferred


class QKTransform(NamedTuple):
    """What is done to each head of queries and keys before they meet: an RMS norm, then RoPE."""

    norms: Sequence[Array] = ()  # the weights for queries and for keys
    epsilon: float = 0.0
    angles: Sequence[Array] = ()  # cosines and sines [tokens, half]

    def __call__(
        self, ops: "Backend", q: Array, k: Array, count: Array
    ) -> tuple[Array, Array, Array | None]:
        """As operations of their own. Also gives the gates, if q has any."""
        q, gates = jnp.split(q, 2, axis=2) if q.shape[2] > k.shape[2] else (q, None)
        if self.norms:
            pairs = zip((q, k), self.norms, strict=True)
            q, k = (ops.rms_norm(x, weight, self.epsilon, count) for x, weight in pairs)
        q, k = rotate_start(ops, [q, k], self.angles, count) if self.angles else (q, k)
        return q, k, gates


NO_TRANSFORM = QKTransform()


def merge_heads(heads: Array, gates: Array | None) -> Input:
    """What `Backend.attend` gives, from [tokens, heads, dim]."""
    flat = heads.reshape(len(heads), -1)
    return flat if gates is None else Gated(gates.reshape(flat.shape), flat, "sigmoid")


def rotate_start(
    ops: "Backend", xs: Sequence[Array], angles: Sequence[Array], count: Array
) -> list[Array]:
    """`Backend.rotate`, by angles that may cover only the start of each head."""
    cos, sin = angles
    width = 2 * cos.shape[-1]
    turned = ops.rotate([x[..., :width] for x in xs], cos, sin, count)
    return [
        t if t.shape == x.shape else jnp.concatenate([t, x[..., width:]], axis=-1)
        for x, t in zip(xs, turned, strict=True)
    ]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Gating:
    """How an MLP's gates open."""

    activation: Activation = "silu"
    limit: float | None = None  # on each gate, and on the size of what it gates
    shift: float = 0.0  # of what it gates, after that

    def __call__(self, gate: Array, up: Array) -> Gated:
        if self.limit:
            gate, up = jnp.minimum(gate, self.limit), up.clip(-self.limit, self.limit)
        return Gated(gate, up + self.shift if self.shift else up, self.activation)


SWIGLU = Gating()


class Needs(NamedTuple):
    """What a model will ask of the kernels."""

    formats: Collection[Format] = ()
    attention: Collection[tuple[int, AttentionParams]] = ()  # with the head size
    expert_formats: Collection[Format] = ()
    delta_rules: Collection[tuple[DeltaHeads, int]] = ()  # with the floats that a page takes
    balances: Collection[int] = ()  # the sizes of the matrices
    samples: bool = False


class Backend(Protocol):
    """`repr` must cover all that changes the compiled code, as it keys the executable cache."""

    @property
    def stacks_kv_caches(self) -> bool:
        """Whether `attend` takes all KV caches as one, which is cheaper to hand to a program."""

    @property
    def prefers_bfloat16(self) -> bool:
        """Whether it would multiply wider floats faster if they were rounded to that, and may."""

    def describe(self) -> str: ...

    def for_logits(self) -> "Backend":
        """The same for the head's product, which may round its input less."""

    def store(self, shapes: Shapes, stages: Stages, joins: Joins = ()) -> Store:
        """A place for weights of those formats and shapes."""

    def widened_bytes(self, shapes: Shapes, joins: Joins) -> int:
        """The most that a step holds of those weights in a wider type."""

    def reserve(self, kv_caches: Sequence[ShapeDtypeStruct]) -> list[Array]:
        """Arrays with unspecified contents."""

    def embed(self, table: Tensor, ids: Array, count: Array) -> Array:
        """The rows of `table` that `ids` name."""

    def project(
        self, x: Input, weights: Sequence[Tensor], count: Array, biases: Sequence[Array | None] = ()
    ) -> list[Array]:
        """`x @ weight.T + bias` for each of the weights."""

    def project_heads(self, x: Array, stack: Tensor, count: Array) -> Array:
        """Each head of x [tokens, heads, inputs] by its own matrix of [heads, outputs, inputs]."""

    def evaluate(self, x: Input, count: Array) -> Array:
        """An input as a plain array, for when more than `project` needs it."""

    def adapt(
        self,
        x: Array,
        outs: Sequence[Array],
        adapters: Adapters,
        offsets: Sequence[int],
        count: Array,
    ) -> list[Array]:
        """Adds to each product of x what each token's adapter has at its offset."""

    def route(
        self, scores: Array, chosen: int, normalize: bool, count: Array
    ) -> tuple[Array, Array]:
        """The ids of each token's best experts, and their softmax: among themselves, if asked."""

    def mix_experts(
        self,
        x: Input,
        ids: Array,
        topk_weights: Array,
        stacks: Sequence[Tensor],
        count: Array,
        gating: Gating = SWIGLU,
        biases: Sequence[Array] = (),
    ) -> Array:
        """Sums the gated MLPs of each token's experts, reading no other's weights.

        The stacks are gate, up and down, each [experts, outputs, inputs]. Without the first, up is
        its own gate. Any biases are flat [experts, outputs]. An id that equals the number of
        experts adds nothing.
        """

    def balance(self, matrices: Array, rounds: int, floor: float) -> Array:
        """Sinkhorn's: divides the columns of [tokens, n, n] by their sums plus `floor`, and then
        `rounds - 1` times both the rows and the columns."""

    def add(self, xs: Sequence[Array], count: Array) -> Array:
        """The sum of several [tokens, width], from the first on."""

    def rms_norm(self, x: Array, weight: Array, epsilon: float, count: Array) -> Array:
        """Normalizes the last axis."""

    def layer_norm(
        self, xs: Sequence[Array], weight: Array, bias: Array | None, epsilon: float, count: Array
    ) -> Array:
        """Of the sum of several [tokens, width]."""

    def gelu(self, x: Array, factors: Array | None, count: Array) -> Array:
        """In its exact form, and then times any factors."""

    def rotate(self, xs: Sequence[Array], cos: Array, sin: Array, count: Array) -> list[Array]:
        """Turns the pairs (i, i + half) of [tokens, heads, 2 * half] by angles [tokens, half]."""

    def attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        transform: QKTransform = NO_TRANSFORM,
        sinks: Array | None = None,
    ) -> tuple[Input, Array]:
        """Stores k and v, and attends over each row's pages. Gives the result and KV cache.

        q is [tokens, heads, dim], k and v are [tokens, kv_heads, dim], and the result is
        [tokens, heads * dim]. Slots that were never written may hold anything. If the heads of q
        are twice as wide as those of k, their second halves are sigmoid gates for the result.
        """

    def store_kv(
        self, k: Array, v: Array, kv_cache: Array, pages: Pages, params: AttentionParams
    ) -> Array:
        """The first half of `attend`."""

    def paged_attention(
        self,
        q: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        bias: Array | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """The second half. Unless it is causal, a row may have more queries than keys.

        A score gains `bias[head, reach + key's position - query's]`, which is [heads, 2 * reach],
        with a reach of all the slots of a table's row. A bias needs a KV head for each head.
        A head's sink is one more score in each of its softmaxes, whose value is zero.
        """

    def sparse_attention(
        self,
        q: Array,
        positions: Array,
        kv_cache: Array,
        pages: Pages,
        params: AttentionParams,
        dim: int,
    ) -> Array:
        """Each token attends to the `positions` [tokens, most] that it names, up to the first -1.

        If q is twice as wide as the cache's heads of `dim`, the cache is latent: a key and its
        value are the halves of one vector, which serves as both.
        """

    def score(self, q: Array, kv_cache: Array, pages: Pages, params: AttentionParams) -> Array:
        """[tokens, heads, the slots of a table's row], unspecified past each row's length."""

    def convolve(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        silu: bool,
        channels: int,
        kv_cache: Array,
        pages: Pages,
        place: StatePlace,
    ) -> tuple[Array, Array]:
        """Each channel of x, causally, by a flat [taps, channels]. Gives the result and KV cache.

        Further columns of x pass through, so that one launch on a GPU can make them all.
        """

    def delta_rule(
        self,
        qkv: Array,
        log_decay: Array,
        beta: Array,
        heads: DeltaHeads,
        kv_cache: Array,
        pages: Pages,
        place: StatePlace,
        norm: Array | None = None,
        epsilon: float = 0.0,
    ) -> tuple[Array, Array]:
        """Gives [tokens, value heads, value_dim] and the KV cache. For each token and value head:

            S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = q @ S

        qkv has all heads of q, then of k, then of v. k is scaled to length 1, and q to
        1 / sqrt(key_dim). To decay by channel, `log_decay` has a third axis, for the rows of S.
        `norm` is the weight of an RMS norm of each head's result.

        Unless the heads correct, there is no `k @ S`, and q and k are taken as they are.
        """

    def sample(self, logits: Array, settings: Array, *, greedy: bool) -> Array:
        """A token for each row, by its `SamplingRow`. If `greedy`, none has a temperature."""
