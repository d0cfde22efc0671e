"""Writing a bundle as a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from jaxinfer.checkpoint import layout
from jaxinfer.checkpoint.arrays import Tree, open_tree, save_tree
from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.checksums import Tally
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.checkpoint.manifest import Manifest, Shard
from jaxinfer.checkpoint.mapped import save_mapped
from jaxinfer.platform.machine import release_freed_memory
from jaxinfer.platform.storage import folder_size, published
from jaxinfer.quant import Table, Tensor
from jaxinfer.quant.tensor import total_bytes

# Orbax writes a tree at a time, so a shard is what has to fit in memory at once.
_SHARD_BYTES = 64 * 2**20


def write_checkpoint(
    bundle: Bundle,
    folder: Path,
    advance: Callable[[int], None],
    finish: Callable[[Path], None] = lambda _: None,
) -> None:
    """Creates `folder`, whole or not at all.

    `advance` hears of each tensor written. `finish` gets the folder while it is still hidden.
    """
    with published(folder) as partial:
        shards, tally = list[Shard](), Tally()

        def besides_tables() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in bundle.read_tensors():
                if not name.startswith(TABLES):
                    yield name, tensor
                    continue
                for part, values in tensor.parts.items():
                    save_mapped(layout.table_file(partial, name, part), values)
                    tally.add(f"{name}.{part}", values)
                advance(1)

        for shard in _in_shards(besides_tables()):
            shards.append(_write_shard(layout.shard_folder(partial, len(shards)), shard, tally))
            advance(len(shard))
            shard.clear()
            release_freed_memory()
        texts = {layout.TOKENIZER: bundle.tokenizer_json, layout.TEMPLATE: bundle.chat_template}
        for name, text in texts.items():
            if text is not None:
                (partial / name).write_bytes(text.encode())
        (checksums := tally.result()).save(partial / layout.CHECKSUMS)
        version = _oldest_version(bundle, has_tables=bool(checksums.index.first_rows))
        checksum = checksums.index.checksum
        manifest = Manifest(version, bundle.info, bundle.tensors, shards, checksum)
        (partial / layout.MANIFEST).write_bytes(msgspec.json.encode(manifest))
        finish(partial)


def _oldest_version(bundle: Bundle, *, has_tables: bool) -> int:
    """That can hold it, so that older releases open all that they can."""
    formats = {tensor.format for tensor in bundle.tensors.values()}
    if any(isinstance(format, Table) and format.is_mirrored for format in formats):
        return layout.WITH_LATTICES
    return layout.WITH_TABLES if has_tables else layout.FORMAT_VERSION


def _write_shard(path: Path, tree: Tree, tally: Tally) -> Shard:
    save_tree(path, tree)
    with open_tree(path) as open_array:
        for name, parts in tree.items():
            for part, values in parts.items():
                tally.add(key := f"{name}.{part}", values, open_array(key))
    return Shard(list(tree), folder_size(path))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[Tree]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = tensor.parts
        size += total_bytes(tensor.parts.values())
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
