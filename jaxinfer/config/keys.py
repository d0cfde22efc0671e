"""A schema seen as a flat list of dotted keys, each of which reads and shows its own value."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from jaxinfer.config.schema import Section
from jaxinfer.config.values import SECRET, VERBATIM, Notation, Words

S = TypeVar("S", bound=Section)


class BadKey(ValueError):
    """A key or its value is wrong. The caller knows whose mistake that is."""


@dataclass(frozen=True)
class Key:
    name: str
    type: Any
    default: Any
    marks: tuple[object, ...]

    @property
    def is_text(self) -> bool:
        return VERBATIM in self.marks or self._bare_type in (str, str | None, Path | None)

    @property
    def _bare_type(self) -> Any:
        return get_args(self.type)[0] if get_origin(self.type) is Annotated else self.type

    @property
    def _words(self) -> tuple[str, ...]:
        return next((mark.words for mark in self.marks if isinstance(mark, Words)), ())

    @property
    def _notation(self) -> Notation | None:
        return next((mark for mark in self.marks if isinstance(mark, Notation)), None)

    def read(self, written: Any, folder: Path) -> Any:
        if isinstance(written, np.generic | np.ndarray):
            written = written.tolist()
        elif isinstance(written, list | tuple):
            written = [item.item() if isinstance(item, np.generic) else item for item in written]
        word = written if isinstance(written, str) and not self.is_text else ""
        if written is None or word == "default" or word in self._words:
            return self.default
        try:
            notation = self._notation
            value = notation.read(written, folder) if notation else self._convert(written)
        except (ValueError, msgspec.ValidationError) as error:
            shown = "" if SECRET in self.marks else f" = {reprlib.repr(written)}"
            words = "".join(f', or "{word}"' for word in self._words)
            reason = str(error).replace("`", "").replace(" | null", "")
            raise BadKey(f"{self.name}{shown}: {reason[:1].lower()}{reason[1:]}{words}") from None
        return value

    def _convert(self, written: Any) -> Any:
        try:
            return msgspec.convert(written, self.type)
        except msgspec.ValidationError:
            if len(choices := _choices(self.type)) > 1:
                raise ValueError(f"expected one of {', '.join(choices)}") from None
            raise

    def show(self, value: Any) -> str:
        if SECRET in self.marks:
            return "configured" if value else "disabled"
        if value is None and self._words:
            return self._words[0]
        return self._notation.show(value) if self._notation else repr(value)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _fields(section: type[Section]) -> Iterator[tuple[Any, Any, tuple[object, ...]]]:
    """Each field, the section it holds (or None), and its marks."""
    for field in msgspec.structs.fields(section):
        annotated = get_origin(field.type) is Annotated
        inner, *marks = get_args(field.type) if annotated else (field.type,)
        is_section = isinstance(inner, type) and issubclass(inner, Section)
        yield field, inner if is_section else None, tuple(marks)


@cache
def keys_of(section: type[Section]) -> dict[str, Key]:
    keys, defaults = {}, section()
    for field, subsection, marks in _fields(section):
        if subsection is None:
            keys[field.name] = Key(field.name, field.type, getattr(defaults, field.name), marks)
            continue
        for key in keys_of(subsection).values():
            name = f"{field.name}.{key.name}"
            keys[name] = Key(name, key.type, key.default, key.marks + marks)
    return keys


def _sections(section: type[Section]) -> set[str]:
    return {name.rpartition(".")[0] for name in keys_of(section)} - {""}


def find_key(section: type[Section], name: str) -> Key:
    keys = keys_of(section)
    if name in keys:
        return keys[name]
    if name in _sections(section):
        example = next(key for key in keys if key.startswith(f"{name}."))
        raise BadKey(f"{name} is a section, with keys such as {example}")
    misplaced = [key for key in keys if key.rpartition(".")[2] == name.rpartition(".")[2]]
    candidates = misplaced or [*keys, *_sections(section)]
    spelt_alike = difflib.get_close_matches(name[:100].lower(), candidates, 1, cutoff=0.7)
    hint = "".join(f"; did you mean {key}?" for key in (spelt_alike or misplaced)[:1])
    raise BadKey(f"unknown key {name[:100]!r}{hint}")


def flatten(section: type[Section], table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        dotted = f"{prefix}{name}"
        if isinstance(value, Mapping) and dotted in _sections(section):
            flat |= flatten(section, value, f"{dotted}.")
        elif dotted.startswith("adapters."):  # these two have keys of the user's own
            flat["adapters"] = {**flat.get("adapters", {}), dotted.partition(".")[2]: value}
        elif dotted.startswith("models."):
            (model, _, key), tables = (
                dotted.partition(".")[2].partition("."),
                flat.get("models", {}),
            )
            flat["models"] = {
                **tables,
                model: {**tables.get(model, {}), key: value} if key else value,
            }
        else:
            flat[dotted] = value
    return flat


def replace(base: S, values: Mapping[str, Any]) -> S:
    """A copy of `base` with some dotted keys changed."""
    for name, value in values.items():
        head, _, rest = name.partition(".")
        changed = replace(getattr(base, head), {rest: value}) if rest else value
        base = msgspec.structs.replace(base, **{head: changed})
    return base


def changed(section: Section) -> list[str]:
    """The keys that do not have their defaults."""
    keys = keys_of(type(section)).values()
    return [key.name for key in keys if attrgetter(key.name)(section) != key.default]
