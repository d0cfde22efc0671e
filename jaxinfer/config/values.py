"""The kinds of value that a key can take, and how each is written."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from jaxinfer.config.hub_ids import from_url, is_hub_id

_BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_MILLISECONDS = {"ms": 1, "s": 1000}


@dataclass(frozen=True)
class Notation:
    """`read(written, folder)` gives the value or raises ValueError, and `show` writes it back."""

    read: Callable[[Any, Path], Any]
    show: Callable[[Any], str] = repr


class Words:
    """Words that stand for None: the program or the model decides."""

    def __init__(self, *words: str) -> None:
        self.words = words


AUTO, DEFAULT, MODEL = Words("auto"), Words("default"), Words("model")
SECRET = "never shown"
VERBATIM = "no string is a word such as `default`"


def _quantity(written: object, units: Mapping[str, int], example: str) -> int:
    if type(written) is int and written >= 0:
        return written
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?) *([a-z]+)", str(written).strip().lower())
    factor = match and {unit.lower(): size for unit, size in units.items()}.get(match[2])
    smallest = next(iter(units))
    if not match or not factor:
        raise ValueError(f'expected a number with a unit ({", ".join(units)}), such as "{example}"')
    amount = Fraction(match[1]) * factor
    if amount.denominator != 1:
        raise ValueError(f"it must come to a whole number of {smallest}")
    return int(amount)


def read_size(written: object) -> int:
    return _quantity(written, _BYTES, "8GiB")


def _exactly(amount: int, units: Mapping[str, int]) -> str:
    fitting = [unit for unit, size in units.items() if amount % size == 0 and size <= (amount or 1)]
    return f"{amount // units[fitting[-1]]}{fitting[-1]}"


def format_bytes(amount: float) -> str:
    """A rounded size, for messages."""
    unit = [unit for unit, size in _BYTES.items() if size <= max(amount, 1)][-1]
    return f"{amount / _BYTES[unit]:.4g} {unit}"


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def _file(written: object, folder: Path) -> Path | None:
    if not isinstance(written, str | os.PathLike):
        raise ValueError("expected a path")
    path = folder / expanded(written)
    try:
        path.exists()
    except OSError as error:  # such as a name that is too long
        raise ValueError(error.strerror) from None
    return path if written else None


def _folders(written: object, folder: Path) -> dict[str, Path]:
    if not isinstance(written, Mapping) or not all(isinstance(n, str) and n for n in written):
        raise ValueError("expected a table of names and folders")
    return {name: _file(path, folder) or folder for name, path in written.items()}


def _tables(written: object, folder: Path) -> dict[str, list[tuple[Mapping[str, Any], Path]]]:
    """Each as it is written, with the folder that its paths start from."""
    if isinstance(written, Mapping) and all(
        isinstance(name, str) and name and isinstance(table, Mapping)
        for name, table in written.items()
    ):
        return {name: [(table, folder)] for name, table in written.items()}
    raise ValueError("expected a table for each model, such as [models.NAME]")


def _model(written: object, folder: Path) -> str:
    """A path, unless nothing is there and it could be a hub id, or is the URL of one."""
    path = _file(written, folder)
    if path is None:
        return ""
    name = from_url(str(written))
    return name if is_hub_id(name) and not path.exists() else str(path)


def _json_object(written: object, folder: Path) -> str | None:
    """A table, JSON text or a JSON file, as JSON text."""
    is_text = isinstance(written, str) and written.lstrip().startswith("{")
    try:
        if not is_text and not isinstance(written, Mapping):
            if (path := _file(written, folder)) is None:
                return None
            written = path.read_text("utf-8-sig")
        value = json.loads(written) if isinstance(written, str) else written
        if not isinstance(value, dict):
            raise TypeError("it is no object")
        return json.dumps(value)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"expected a JSON object, or a file with one: {error}") from None


def _seed(written: object, _: Path) -> int:
    if isinstance(written, str) and re.fullmatch(r"[0-9]{1,20}", written):
        written = int(written)  # TOML's own integers end at 2**63
    if type(written) is not int or not -(2**63) <= written < 2**64:
        raise ValueError("expected a 64-bit integer")
    return written % 2**64


BYTES = Notation(lambda v, _: read_size(v), lambda v: _exactly(v, _BYTES))
MILLISECONDS = Notation(
    lambda v, _: _quantity(v, _MILLISECONDS, "30s"), lambda v: _exactly(v, _MILLISECONDS)
)

Size = Annotated[int, BYTES]
Milliseconds = Annotated[int, MILLISECONDS]
File = Annotated[Path | None, Notation(_file, lambda path: repr(str(path or "")))]
Folders = Annotated[dict[str, Path], Notation(_folders, lambda named: repr(list(named)))]
ModelTables = Annotated[dict[str, Any], Notation(_tables, lambda named: repr(list(named)))]
ModelName = Annotated[str, Notation(_model)]
JsonObject = Annotated[str | None, Notation(_json_object)]
Seed = Annotated[int | None, Notation(_seed), Words("random")]

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Text = Annotated[str, Meta(min_length=1)]
