"""What a checkpoint folder holds, and where. See docs/reference/checkpoints.md."""

import os
import re
from pathlib import Path

import msgspec

FORMAT_VERSION = 1
WITH_TABLES = 2  # the version of a checkpoint that has those, which the first has no place for
WITH_LATTICES = 3  # and of one with IQ1, IQ2 or IQ3 weights, whose formats are as new
MANIFEST, TOKENIZER, TEMPLATE = "manifest.json", "tokenizer.json", "chat_template.jinja"
TEXT_FILES, CHECKSUMS = (MANIFEST, TOKENIZER, TEMPLATE), "checksums"
TABLES = "tables."  # then `{layer}.{shard}`: the tensors that stay on disk, to be read by row


class Version(msgspec.Struct):
    jaxinfer_format: int


def is_checkpoint(folder: Path) -> bool:
    try:
        msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Version)
    except (OSError, ValueError):
        # Damaged, which reading it will explain.
        return os.path.isdir(shard_folder(folder, 0))  # noqa: PTH112 (it never raises)
    return True


def shard_folder(folder: Path, index: int) -> Path:
    return folder / "weights" / str(index)


def table_file(folder: Path, name: str, part: str) -> Path:
    if not re.fullmatch(r"\d+\.\d+", numbers := name.removeprefix(TABLES)):
        raise ValueError(f"{name} names no shard of a table")
    return folder / "tables" / f"{numbers}.{part}"
