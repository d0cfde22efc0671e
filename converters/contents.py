"""What a source holds, in its own terms and whether or not jaxinfer can run it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.converters.files import read_json
from jaxinfer.converters.gguf.splits import read_whole_header
from jaxinfer.converters.locating import Kind, kind_of
from jaxinfer.converters.safetensors.shards import list_tensors


class Entry(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Contents:
    kind: Kind
    architecture: object
    tensors: list[Entry]


def read_contents(path: Path, overlay: str | None) -> Contents:
    kind = kind_of(path)
    if kind == "checkpoint":
        bundle = read_checkpoint(path)
        entries = [Entry(n, t.format.name, t.shape, t.bytes) for n, t in bundle.tensors.items()]
        return Contents(kind, bundle.info.family, entries)
    if kind == "GGUF":
        header = read_whole_header(path)
        entries = [
            Entry(n, t.type.name, t.shape, t.rows * t.row_bytes) for n, t in header.tensors.items()
        ]
        return Contents(kind, header.metadata.get("general.architecture"), entries)
    if kind == "safetensors":
        entries = [Entry(n, t.type, t.shape, t.size) for n, t in list_tensors(path).items()]
        return Contents(kind, _model_type(path if path.is_dir() else path.parent), entries)

    from jaxinfer.converters.onnx.folder import open_folder  # onnx is slow to import
    from jaxinfer.converters.onnx.graph import read_graph

    model = open_folder(path, overlay)
    stored = read_graph(model.stages).stored.values()
    entries = [Entry(t.proto.name, t.dtype.name, t.shape, t.size) for t in stored]
    stated = model.genai.sizes["model_type"] if model.genai else _model_type(model.path)
    return Contents(kind, stated, entries)


def _model_type(folder: Path) -> object:
    return read_json(folder / "config.json", optional=True).get("model_type")
