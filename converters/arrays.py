"""Weights that a program holds as arrays, under the names of the model's safetensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from flax import nnx
from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo
from jaxinfer.converters.matching import Naming, text_name
from jaxinfer.converters.safetensors.reader import Files, sort_tensors, without_copies
from jaxinfer.converters.safetensors.shards import Stored
from jaxinfer.converters.safetensors.weights import assemble
from jaxinfer.converters.towers import without_spare
from jaxinfer.converters.weights import Weight, bare_bundle
from jaxinfer.errors import ModelError
from jaxinfer.layers.predictor import PREFIX
from jaxinfer.models.family import REORDERED
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import ADAPTERS, PREFIXES, TowerKind

SOURCE = Path("`weights`")  # stands for a file's name in messages
_TYPES = {"float64": "F32", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_DEEPEST = 32


@dataclass(frozen=True)
class _Lent(Stored):
    fetch: Callable[[], Any] = field(compare=False)

    def read(self) -> Any:
        return self.fetch().astype(self.dtype, copy=False)


def flattened(weights: Any) -> dict[str, Any]:
    """By dotted name, from nested mappings and lists, or from pairs of a name and an array."""
    try:
        tree = weights if isinstance(weights, Mapping) else dict(iter(weights))
    except (TypeError, ValueError):
        raise ModelError("weights must be a dict of arrays, or (name, array) pairs") from None
    arrays: dict[str, Any] = {}
    for name, array in _leaves(tree, ()):
        if name in arrays:
            raise ModelError(f"{SOURCE} has {name} twice")
        arrays[name] = _checked(name, array)
    if not arrays:
        raise ModelError(f"{SOURCE} is empty")
    return arrays


def _leaves(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEEPEST:
        raise ModelError(f"{SOURCE} is nested more than {_DEEPEST} deep")
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(branch, path + (key if isinstance(key, tuple) else (key,)))
    else:
        yield ".".join(map(str, path)), tree.get_value() if isinstance(tree, nnx.Variable) else tree


def _checked(name: str, array: Any) -> Any:
    if not isinstance(array, np.ndarray | jax.Array) or isinstance(array, jax.core.Tracer):
        raise ModelError(f"{name} is a {type(array).__name__}, and not a JAX or NumPy array")
    if array.dtype.name not in _TYPES:
        raise ModelError(f"{name} is {array.dtype.name}, and not one of {', '.join(_TYPES)}")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ModelError(f"{name} has been deleted, as by donating it to a function")
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        raise ModelError(f"{name} is partly in other processes: gather it first")
    return array


def as_files(arrays: Mapping[str, Any], bring: Callable[[Any], Any]) -> Files:
    """Each is looked up as it is read, so clearing `arrays` lets go of them all."""

    def fetch(name: str) -> Any:
        return bring(arrays[name])

    return {
        name: _Lent(SOURCE, name, _TYPES[x.dtype.name], x.shape, 0, x.nbytes, partial(fetch, name))
        for name, x in arrays.items()
    }


class ArrayMatcher:
    """Gives the arrays for a model that is converted already, by our names."""

    def __init__(self, info: ModelInfo) -> None:
        self._family = family = find_family(info.family)
        config = {key: value for key, value in info.config.items() if key != REORDERED}
        self._info = structs.replace(info, config=config)
        self._naming = Naming.of(family.network(config), family.safetensors_names)

    def some(self, files: Files) -> dict[str, Weight]:
        """Without those that only draft, or belong to a tower that was not converted."""
        own, of_towers = self._sorted(files)
        return self._naming.match_some(SOURCE, own) | of_towers

    def in_place_of(self, bundle: Bundle, files: Files) -> Bundle:
        """They must make a whole model. Only towers and drafters may stay as they are."""
        own, of_towers = self._sorted(files)
        weights = self._naming.match(SOURCE, own) | of_towers
        others = (name for name in bundle.tensors if name.startswith((PREFIX, ADAPTERS, *PREFIXES)))
        kept = {n: Weight(bundle.tensors[n], partial(bundle.read_whole, n)) for n in others}
        bare = bare_bundle(self._info, kept | weights)
        return replace(
            bare, tokenizer_json=bundle.tokenizer_json, chat_template=bundle.chat_template
        )

    def _sorted(self, given: Files) -> tuple[dict[str, Weight], dict[str, Weight]]:
        names, config, files = self._naming.names, dict(self._info.config), dict[str, Stored]()
        for name, tensor in given.items():
            if (first := files.setdefault(self._usual(name), tensor)) is not tensor:
                raise ModelError(f"{SOURCE} has one weight twice, as {first.name} and {name}")
        used, _, towers = sort_tensors(files, self._family, names, config)
        own = without_copies(SOURCE, assemble(used, {}), names, config)
        if config != self._info.config:
            head, embeddings = (names(f"{module}.weight") for module in ("lm_head", "embed_tokens"))
            raise ModelError(f"{head} differs from {embeddings}, and this model ties the two")
        return own, {n: w for tower in towers for n, w in self._of_tower(*tower).items()}

    def _usual(self, given: str) -> str:
        """Files of a model without its head leave out the prefix."""
        names, stacks = self._naming.names, self._naming.stacks
        name = names.usual(text_name(given))
        return names.prefix + name if name not in stacks and names.prefix + name in stacks else name

    def _of_tower(self, kind: TowerKind, files: Files) -> dict[str, Weight]:
        if not files or not (fields := getattr(self._info, kind.modality)):
            return {}
        config = msgspec.convert(fields, kind.config_type)
        naming = Naming.of(kind.model_type(config), kind.names)
        found = naming.match_some(SOURCE, without_spare(config, assemble(files, {})))
        return {f"{kind.modality}.{name}": weight for name, weight in found.items()}
