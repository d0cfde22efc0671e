"""What a file format calls a family's tensors, and how it stores them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxinfer.quant.arrays import numpy_for


class Change(NamedTuple):
    """Between a stored vector and ours."""

    to_ours: Callable[[Any], Any]
    to_theirs: Callable[[Any], Any]


PLUS_ONE = Change(lambda x: 1 + x, lambda x: x - 1)
EXP = Change(lambda x: numpy_for(x).exp(x), np.log)
MINUS_EXP = Change(lambda x: -numpy_for(x).exp(x), lambda x: np.log(-x))


@dataclass(frozen=True)
class Names:
    """From the name of our module, or of one weight, to theirs, with `{}` for a layer's number.

    Modules that share a name are stacked in one tensor, in the order in which a model makes them.
    """

    modules: Mapping[str, str]
    prefix: str = ""  # a module that is not listed keeps its name, after this
    transposed: tuple[str, ...] = ()  # endings of the float tensors that are [inputs, outputs]
    either_way: tuple[str, ...] = ()  # and of those that are so unless their shape is ours
    # By the ending of a tensor, where it has each of our rows, given a model's config.
    orders: Mapping[str, Callable[[Any], NDArray[Any]]] = field(default_factory=dict)
    unused: str = "(?!)"  # a pattern for the tensors that a text model does without
    values: Mapping[str, Change] = field(default_factory=dict)  # by a pattern for their name
    # Endings of tensors that some files have in place of others, whose rows they stack.
    joined: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    has_experts_apart: bool = False  # and not joined, when transformers saves them
    # The reverse: endings of tensors whose rows some files have as several.
    parted: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    turned: tuple[str, ...] = ()  # endings of our stacks whose matrices files have transposed
    integers: str = "(?!)"  # a pattern for the short vectors that `read_config` is given
    tables: str = "(?!)"  # one for the shards of n-gram tables, with their layer and number
    renamed: Mapping[str, str] = field(default_factory=dict)  # patterns in some files' names
    copies: Mapping[str, str] = field(default_factory=dict)  # further names of a shared tensor
    zeros: tuple[str, ...] = ()  # endings of the vectors that are zero if a file lacks them

    def __call__(self, weight: str) -> str:
        numbers, pattern = re.findall(r"\b\d+\b", weight), re.sub(r"\b\d+\b", "{}", weight)
        module, _, leaf = pattern.rpartition(".")
        if (numbered := weight.rpartition(".")[0]) in self.modules:
            module = numbered
        theirs = f"{self.modules.get(module, self.prefix + module)}.{leaf}".removeprefix(".")
        return self.modules.get(pattern, theirs).format(*numbers)

    def change_of(self, theirs: str) -> Change | None:
        return next(
            (its for pattern, its in self.values.items() if re.search(pattern, theirs)), None
        )

    def usual(self, theirs: str) -> str:
        for pattern, replacement in self.renamed.items():
            theirs = re.sub(pattern, replacement, theirs)
        return theirs

    def extended(self, modules: Mapping[str, str], **changes: Any) -> "Names":
        joined = {**self.joined, **changes.pop("joined", {})}
        return replace(self, modules={**self.modules, **modules}, joined=joined, **changes)

    def in_layers(self, start: str, modules: Mapping[str, str], **changes: Any) -> "Names":
        """`extended`, by names within a layer. Theirs follow that start."""
        whole = {f"layers.{{}}.{ours}": start + theirs for ours, theirs in modules.items()}
        return self.extended(whole, **changes)
