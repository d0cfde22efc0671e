"""A weight that a file holds, which is described now and read later."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo, TensorInfo
from jaxinfer.converters.text_files import TextAssets
from jaxinfer.models.family import REORDERED, Family
from jaxinfer.quant import Floats, Tensor
from jaxinfer.quant.arrays import numpy_for
from jaxinfer.quant.pieces import take


@dataclass(frozen=True)
class Weight:
    info: TensorInfo
    read: Callable[[], Tensor]
    order: NDArray[Any] | None = None  # the input that each column takes, if they are shuffled

    @staticmethod
    def of(values: NDArray[Any]) -> "Weight":
        tensor = Tensor.of_floats(values)
        return Weight(TensorInfo(tensor.format, tensor.shape), lambda: tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    def equals(self, other: "Weight") -> bool:
        if self.info != other.info:
            return False
        ours, theirs = self.read().parts, other.read().parts
        return all(numpy_for(its).array_equal(its, theirs[name]) for name, its in ours.items())

    def rows(self, chosen: NDArray[Any]) -> "Weight":
        info = TensorInfo(self.info.format, (len(chosen), *self.shape[1:]))
        return replace(self, info=info, read=lambda: self.read().take_rows(chosen))

    def split(self, sizes: list[int], experts: int = 1) -> list["Weight"]:
        """The weights that are stacked in this one, or in each of its experts."""
        if len(sizes) == 1:
            return [self]
        rows, edges = np.arange(sum(sizes)).reshape(experts, -1), np.cumsum(sizes)[:-1] // experts
        return [self.rows(part.ravel()) for part in np.hsplit(rows, edges)]

    @staticmethod
    def stacked(weights: Sequence["Weight"]) -> "Weight":
        """Of matrices that are alike."""
        format, (rows, columns) = weights[0].info.format, weights[0].shape
        shape = (len(weights) * rows, columns)

        def read() -> Tensor:
            tensors = (weight.read() for weight in weights)
            if (first := next(tensors)).is_on_device:
                each = [tensor.parts for tensor in (first, *tensors)]
                return Tensor(format, shape, jax.tree.map(lambda *xs: jnp.vstack(xs), *each))
            parts = {name: np.empty(p.shape, p.dtype) for name, p in format.parts(shape).items()}
            for index, tensor in enumerate(chain([first], tensors)):
                for name, part in tensor.parts.items():
                    parts[name][index * rows : (index + 1) * rows] = part
            return Tensor(format, shape, parts)

        return Weight(TensorInfo(format, shape), read)

    def mapped(self, change: Callable[[Any], Any], shape: tuple[int, ...]) -> "Weight":
        """A function of its values, in float32."""
        return Weight(
            TensorInfo(Floats("float32"), shape),
            lambda: Tensor.of_floats(change(self.read().decode())),
        )

    def flattened(self) -> "Weight":
        """Of floats [experts, rows, columns]."""
        return self.reshaped((math.prod(self.shape[:-1]), self.shape[-1]))

    def reshaped(self, shape: tuple[int, ...]) -> "Weight":
        """Of floats."""
        return Weight(
            TensorInfo(self.info.format, shape),
            lambda: Tensor.of_floats(self.read().parts["values"].reshape(shape)),
        )

    def by_tap(self) -> "Weight":
        """From a convolution's [channels, taps]."""
        return self.mapped(lambda values: values.T.ravel(), (math.prod(self.shape),))

    def turned(self, experts: int) -> "Weight":
        """With each of its matrices transposed, which a packed format cannot be."""
        (rows, columns), format = self.shape, self.info.format
        plain = self if isinstance(format, Floats) else self.mapped(np.asarray, self.shape)
        shape = experts * columns, rows // experts

        def read() -> Tensor:
            values = plain.read().parts["values"].reshape(experts, -1, columns)
            return Tensor.of_floats(values.swapaxes(1, 2).ravel().reshape(shape))

        return Weight(TensorInfo(plain.info.format, shape), read)

    def transposed(self) -> "Weight":
        assert isinstance(self.info.format, Floats)
        return self.turned(1)


def bundle_of(
    name: str,
    family: Family,
    config: dict[str, Any],
    weights: Mapping[str, Weight],
    text: TextAssets,
    settings: dict[str, Any] | None = None,
) -> Bundle:
    """`weights` go by our names."""
    orders = {
        weight.removesuffix(".weight"): Weight.of(stored.order.astype(np.float32))
        for weight, stored in weights.items()
        if stored.order is not None
    }
    weights = {**weights, **{f"{module}.order": order for module, order in orders.items()}}
    info = ModelInfo(
        name,
        family.name,
        config | ({REORDERED: list(orders)} if orders else {}),
        text.generation,
        text.bos_token_id,
        text.special_tokens,
        text.closing_token_id,
        settings or {},
    )
    bare = bare_bundle(info, weights)
    return replace(bare, tokenizer_json=text.tokenizer_json, chat_template=text.chat_template)


def bare_bundle(info: ModelInfo, weights: Mapping[str, Weight]) -> Bundle:
    tensors = {name: weight.info for name, weight in weights.items()}
    return Bundle(
        info,
        tensors,
        lambda: ((name, w.read()) for name, w in weights.items()),
        cutter=lambda name, piece: take(weights[name].read(), piece),
    )


def joined(bundle: Bundle, weights: Mapping[str, Weight], prefix: str) -> Bundle:
    return bundle.joined(bare_bundle(bundle.info, weights), prefix)
