"""Reading the small files beside a model's weights, and knowing those that are no weights."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from jaxinfer.converters.watching import is_there, note
from jaxinfer.errors import ModelError, OutOfReach

MERGES = "merges.txt"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
FOREIGN_SUFFIXES = (*_PICKLE_SUFFIXES, ".ninfer")  # those that `refuse_foreign` explains
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

# Empty files of the right size, each with what opens the file on the hub that it stands for.
STAND_INS: dict[Path, Callable[[], BinaryIO]] = {}


def open_file(path: Path) -> BinaryIO:
    return STAND_INS[path]() if path in STAND_INS else path.open("rb")


def read_bytes(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    """Fewer, if the file has been cut short."""
    with open_file(path) as file:
        file.seek(offset)
        data = np.empty(size, np.uint8)
        return data[: cast(BufferedReader, file).readinto(data.data)]


def needs_merges(folder: Path) -> bool:
    """Whether its tokenizer is a vocab.json, which is nothing without that file."""
    has_other = any((folder / name).exists() for name in ("tokenizer.json", "source.spm"))
    return (folder / "vocab.json").exists() and not has_other


class FileBytes:
    """A file's bytes by slices. A memory map would raise SIGBUS if the file were cut short."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        self._file.seek(start)
        if len(data := self._file.read(size := max(stop - start, 0))) < size:
            raise ValueError("it was cut short")
        return data


@contextmanager
def bytes_of(path: Path) -> Iterator[FileBytes]:
    note(path)
    with open_file(path) as file:
        yield FileBytes(file)


def first_bytes(path: Path) -> bytes:
    note(path)
    try:
        with open_file(path) as file:
            return file.read(64)
    except OSError as error:
        raise OutOfReach(f"cannot read {path}: {error.strerror}") from None


def refuse_lfs_pointer(path: Path) -> None:
    if b"version https://git-lfs" in first_bytes(path)[:32]:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def refuse_foreign(path: Path) -> None:
    """Explains a file that is sometimes taken for weights which jaxinfer could read."""
    refuse_lfs_pointer(path)
    start, suffix = first_bytes(path), path.suffix.lower()
    if suffix == ".ninfer":
        raise ModelError(
            f"{path} is packed for NInfer's own kernels: use the model that it was made from"
        )
    if start.startswith(_PICKLE_STARTS) and (suffix in _PICKLE_SUFFIXES or start[8:9] != b"{"):
        raise ModelError(
            f"{path} is a pickle, which runs code when loaded: save the model as safetensors"
        )


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise OutOfReach(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not is_there(path):
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def refuse_adapter(folder: Path, name: str | None = None) -> None:
    """For a folder that has a PEFT adapter and no model."""
    path = folder / "adapter_config.json"
    if not path.exists() or any(map(_is_a_models, folder.glob("*.safetensors"))):
        return
    base = read_json(path).get("base_model_name_or_path") or "its base model"
    raise ModelError(
        f"{name or folder} is a PEFT adapter, not a model. Load {base} as the model, give this "
        "folder a name under [adapters] or in load_adapter, and ask for that name as `adapter`"
    )


def _is_a_models(weights: Path) -> bool:
    return not weights.name.startswith("adapter_")
