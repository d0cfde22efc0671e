"""A model that llama-gguf-split has cut into several files."""

from pathlib import Path

from jaxinfer.converters.gguf.header import Header, read_header
from jaxinfer.converters.names import part_names
from jaxinfer.errors import ModelError


def read_whole_header(path: Path) -> Header:
    """The first part's metadata, with the tensors of all."""
    named = read_header(path)
    if (count := named.get("split.count", int, 1)) <= 1:
        return named
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf"
        )
    parts = []
    for number, part in enumerate(paths):
        if not part.is_file():
            raise ModelError(f"{path} is one of {count} parts, and {part.name} is missing")
        parts.append(named if part == path else read_header(part))
        if parts[-1].get("split.no", int) != number:
            raise ModelError(f"{part} is not part {number + 1} of its model")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != (expected := parts[0].get("split.tensors.count", int)):
        raise ModelError(f"the parts of {path} hold {len(tensors)} tensors, not {expected}")
    return Header(paths[0], parts[0].metadata, tensors)
