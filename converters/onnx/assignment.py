"""Gives a traced graph's weights to a family's modules, and checks that both compute the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxinfer.converters.onnx.fused import attend, attention_mask
from jaxinfer.converters.onnx.trace import Trace, Unexpected, Use, Values
from jaxinfer.converters.weights import Weight
from jaxinfer.layers.basic import Embedding, Linear
from jaxinfer.layers.cache import PagedKV, RecurrentState
from jaxinfer.layers.experts import StackedLinear
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.ranks import SINGLE_RANK
from jaxinfer.layers.weights import bind, declared_weights, modules
from jaxinfer.models.family import LanguageModel
from jaxinfer.ops import Input, Pages, QKTransform, StatePlace, merge_heads
from jaxinfer.ops.reference import Reference

M = TypeVar("M", bound=nnx.Module)


@dataclass(frozen=True, eq=False)
class Site:
    """Where a module's weight is in the graph. A fused matrix has several."""

    module: str
    use: Use
    rows: slice
    weight: Weight
    bias: Weight | None


def assign(model: nnx.Module, trace: Trace, *, has_head: bool = True) -> dict[str, Site]:
    """A model makes its modules of each kind in the order in which they feed the logits."""
    shapes = {name: weight.shape for name, weight in declared_weights(model).items()}
    wanted: dict[str, list[str]] = {"embeddings": [], "matrices": [], "norms": []}
    for name, module in modules(model):
        if f"{name}.weight" in shapes:
            kinds = [
                (Embedding, "embeddings"),
                (Linear | StackedLinear, "matrices"),
                (object, "norms"),
            ]
            wanted[next(kind for cls, kind in kinds if isinstance(module, cls))].append(name)
    is_tied = has_head and "embed_tokens.weight" in shapes and "lm_head.weight" not in shapes
    products = trace.products[:-1] if is_tied else trace.products

    sites: dict[str, Site] = {}
    for (kind, names), uses in zip(
        wanted.items(), [trace.tables, products, trace.norms], strict=True
    ):
        for use in uses:
            sites |= _fill(use, names, shapes, kind)
        if names:
            raise Unexpected(f"it lacks {kind}, from {names[0]} on")
    return sites


def _fill(use: Use, names: list[str], shapes: dict[str, Any], kind: str) -> dict[str, Site]:
    """Takes as many of `names` as the used weight has rows for."""
    taken, sizes = [], list[int]()
    while sum(sizes) < use.weight.shape[0]:
        if not names:
            raise Unexpected(f"it has too many {kind}")
        taken.append(names.pop(0))
        rows, *columns = shapes[f"{taken[-1]}.weight"]
        sizes.append(rows)
        if sum(sizes) > use.weight.shape[0] or tuple(columns) != use.weight.shape[1:]:
            raise Unexpected(
                f"{taken[-1]} is {(rows, *columns)}, but it has {use.weight.shape} there"
            )
    if use.bias and len(taken) > 1 and use.bias.shape != use.weight.shape[:1]:
        raise Unexpected(f"the bias of {taken[0]} is {use.bias.shape}")
    biases: Sequence[Weight | None] = use.bias.split(sizes) if use.bias else [None] * len(sizes)
    pieces = zip(taken, sizes, np.cumsum(sizes), use.weight.split(sizes), biases, strict=True)
    return {n: Site(n, use, slice(end - size, end), w, b) for n, size, end, w, b in pieces}


def weights_of(model: nnx.Module, sites: dict[str, Site]) -> dict[str, Weight]:
    """By our names. The builder leaves out a bias of zeros."""
    declared, weights = declared_weights(model), {}
    for name, site in sites.items():
        weights[f"{name}.weight"] = site.weight
        if bias := declared.get(f"{name}.bias"):
            weights[f"{name}.bias"] = site.bias or Weight.of(np.zeros(bias.shape, "f"))
            if site.bias and site.bias.shape != bias.shape:
                raise Unexpected(f"the bias of {name} is {site.bias.shape}")
        elif site.bias and site.bias.read().decode().any():
            raise Unexpected(f"{name} has a bias")
    return weights


def replaying(
    model: M, weights: dict[str, Weight], sites: dict[str, Site], trace: Trace, tokens: int
) -> tuple[M, ForwardContext]:
    """A model and a step that give the trace's stand-ins for products, if given its inputs."""
    bound = {
        name: weight.read().decode() if len(weight.shape) == 1 else sites[name.rpartition(".")[0]]
        for name, weight in weights.items()
    }
    return bind(model, bound), cast(ForwardContext, _Step(_Replay(trace=trace), tokens, tokens))


def verify(
    model: LanguageModel, sites: dict[str, Site], trace: Trace, ids: Values, positions: Values
) -> None:
    model, step = replaying(model, weights_of(model, sites), sites, trace, len(ids))
    given: Any = ids, positions[None]
    model.logits(model(model.embed(given[0], step), given[1], step)[-1], step)


@dataclass(frozen=True)
class _Step:
    """Of one sequence, with nothing before it."""

    ops: "_Replay"
    count: int
    reach: int
    bias: Any = None  # as `TextsContext` has them
    adapters = None
    additions = ()
    ranks = SINGLE_RANK
    through = ForwardContext.through

    def is_long(self, tokens: int) -> Values:
        return np.zeros(tokens, bool)

    def attend(
        self, kv: PagedKV, q: Any, k: Any, v: Any, scale: float, transform: QKTransform
    ) -> Input:
        q, k, gates = transform(self.ops, q, k, jnp.int32(self.count))
        q, k, v = map(np.asarray, (q, k, v))
        mask, each = attention_mask(self.count, kv.window, causal=kv.causal), np.arange(self.count)
        if self.bias is not None:
            mask = mask + np.asarray(self.bias)[:, self.reach + each - each[:, None]]
        mixed = attend(q, k, v, scale, mask)
        return merge_heads(jnp.asarray(mixed), gates)

    def recur(
        self, state: RecurrentState, inputs: Any, operation: Callable[..., Any], *fixed: Any
    ) -> Any:
        pages = Pages(*map(jnp.array, ([0, self.count], [self.count], [[0]])))
        kv_cache, place = jnp.zeros((1, state.floats)), StatePlace(0, state.floats)
        return operation(*inputs, *fixed, kv_cache, pages, place)[0]


@dataclass(frozen=True)
class _Replay(Reference):
    trace: Trace = field(default_factory=Trace)

    def embed(self, table: Any, ids: Any, count: Any) -> Any:
        if not np.array_equal(table.use.given.ravel(), ids):
            raise Unexpected(f"it looks other rows up in {table.module}")
        return table.use.result.reshape(len(ids), -1)

    def _products(self, x: Any, weights: Sequence[Any], count: Any) -> list[Any]:
        plain = np.asarray(self.evaluate(x, count))
        return [self._product(plain, site) for site in weights]

    def _product(self, x: Values, site: Any) -> Values:
        is_tied_head = any(site.use is table for table in self.trace.tables)
        use: Any = self.trace.products[-1] if is_tied_head else site.use
        self._compare(x, use, "the head" if is_tied_head else site.module)
        return use.result.reshape(len(x), -1)[:, site.rows]

    def mix_experts(
        self, x: Any, ids: Any, shares: Any, stacks: Sequence[Any], count: Any, *_: Any
    ) -> Any:
        x, (gate, _, down) = self.evaluate(x, count), stacks
        if down.use.result is None or down.use.result.size != x.size:
            raise Unexpected(f"it has no experts at {gate.module}")
        of_all = np.zeros(down.use.given.shape, np.float32)
        np.put_along_axis(of_all, np.asarray(ids), np.asarray(shares), axis=1)
        self._compare(np.asarray(x), gate.use, gate.module)
        self._compare(of_all, down.use, down.module)
        return down.use.result.reshape(x.shape)

    def _compare(self, x: Values, use: Any, name: str) -> None:
        if not agree(self.trace, x, use.given):
            raise Unexpected(f"it gives another input to {name}")


def agree(trace: Trace, ours: Values, theirs: Values) -> bool:
    tolerance = (2e-2 if trace.has_halves else 1e-3) * np.abs(ours).max()
    is_alike = np.size(theirs) == ours.size
    return is_alike and bool(np.abs(np.ravel(theirs) - ours.ravel()).max() <= tolerance)
