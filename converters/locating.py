"""Where a source is, what kind it is, and whether it has changed."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from jaxinfer.checkpoint.layout import FORMAT_VERSION, TEXT_FILES, is_checkpoint
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.config.hub_ids import HubId, is_hub_id
from jaxinfer.config.schema import Model
from jaxinfer.converters.names import INDEX, SMALL_FILES, part_names
from jaxinfer.errors import ModelError, OutOfReach
from jaxinfer.platform.storage import digest

Kind = Literal["checkpoint", "safetensors", "ONNX", "GGUF"]

# Raise this when the same files come to give another checkpoint: those in caches are made again.
CONVERTER_VERSION = 3
# And all after it.
_PRECISION = re.compile(r"[-._](ud-)?([it]?q\d|b?f16|f32|mxfp4).*|-\d{5}-of-.*|\.gguf")

_USUAL_WEIGHTS = ("model.safetensors", INDEX)
USUAL_GRAPHS = ("model.onnx", "decoder_model.onnx")  # as Optimum names them
_NOT_STAMPED = (".toml", ".yaml", ".yml", ".md", ".txt", ".log", ".jsonl", ".py", ".ipynb", ".sh")


def kind_of(path: Path) -> Kind:
    if is_checkpoint(path):
        return "checkpoint"
    if path.is_dir():
        suffixes = {file.suffix.lower() for file in path.iterdir()}
        has_graph = ".onnx" in suffixes and ".safetensors" not in suffixes
        return "ONNX" if has_graph or (path / "genai_config.json").exists() else "safetensors"
    if path.suffix.lower() == ".onnx" or path.name == "genai_config.json":
        return "ONNX"
    if path.suffix.lower() == ".json":
        raise ModelError(f"{path} holds no weights: name its folder, or set model.random_weights")
    return "safetensors" if path.suffix.lower() == ".safetensors" else "GGUF"


def origin_of(model: Model, stamp: Callable[[str], str] = lambda _: "") -> Origin:
    source = model.path if is_hub_id(model.path) else str(Path(model.path).absolute())
    options = digest(FORMAT_VERSION, model.quantize, model.overlay, model.random_weights)
    if projector := projector_of(model, listing=False):
        options = digest(options, projector, stamp(projector))
    return Origin(source, stamp(source), options, CONVERTER_VERSION)


def projector_of(model: Model, *, listing: bool = True) -> str | None:
    """The `mmproj` file of a GGUF. Without `listing`, a hub id stands for the one that it has."""
    is_gguf = model.path.lower().endswith(".gguf")
    if model.mmproj and not is_gguf:
        raise ModelError(f"model.mmproj is set, but {model.path} is no GGUF")
    if model.mmproj or not is_gguf or (model.vision is False and not model.audio):
        return model.mmproj or None
    if not is_hub_id(model.path):
        folder = Path(model.path).absolute().parent
        best = _best(model, [path.name for path in folder.glob("*")])
        return best and str(folder / best)
    if not listing:
        return model.path
    from jaxinfer.converters import hub  # a warm start has no use for its library

    paths = [path for path in hub.list_files(model.path) if "mmproj" in path.name.lower()]
    beside = [path for path in paths if path.parent == HubId.parse(model.path).folder]
    best = _best(model, list(map(str, beside or paths)))
    return best and f"{model.path.partition(':')[0]}:{best}"


def _best(model: Model, names: list[str]) -> str | None:
    """Of projectors that differ only in their precision, the one in 16 bits. Unless one is asked
    for, a folder with several models has none, as it might be another's."""
    found = sorted(name for name in names if re.fullmatch(r".*mmproj.*\.gguf", name.lower()))
    others = (
        name.lower() for name in names if name.lower().endswith(".gguf") and name not in found
    )
    is_clear = len({re.sub(r"bf16|f16|f32|q8_0", "", name.lower()) for name in found}) == 1
    if not (model.vision or model.audio) and (
        not is_clear or len({_PRECISION.sub("", name) for name in others}) > 1
    ):
        return None
    if not is_clear:
        raise ModelError(
            f"model.vision is set, and there are {len(found)} mmproj files beside {model.path}: "
            "name its own as model.mmproj"
        )
    return min(found, key=lambda name: "f16" not in name.lower())


def source_files(source: str) -> list[Path]:
    """Those that a reader looks for by name, there or not. They lead it to any others.

    A hub id has none, as it is taken to stay as it was.
    """
    if is_hub_id(source):
        return []
    with _opening(source) as path:
        if is_checkpoint(path):
            return [path / name for name in TEXT_FILES]
        if path.is_file() and path.suffix.lower() not in (".json", ".onnx", ".safetensors"):
            return [path.with_name(name) for name in part_names(path.name)]
        home = path if path.is_dir() else path.parent
        is_onnx = path.suffix.lower() == ".onnx" or (path == home and kind_of(path) == "ONNX")
        files = [home / name for name in SMALL_FILES]
        if is_onnx and not any((home / f"{n}config.json").exists() for n in ("", "genai_")):
            files += [home.parent / name for name in SMALL_FILES]  # as Optimum lays it out
        if path != home:
            return [*files, path]
        if (home / "genai_config.json").exists():
            return files
        usual = [home / name for name in (USUAL_GRAPHS if is_onnx else _USUAL_WEIGHTS)]
        loose = (p for p in home.iterdir() if p.suffix.lower() in (".onnx", ".safetensors"))
        return files + (usual if any(map(Path.exists, usual)) else sorted(loose))


def stamp(source: str) -> str:
    """How converter 0 told a source's files apart, and so whether its conversion is of these."""
    if is_hub_id(source):
        return ""
    with _opening(source) as path:
        if path.is_file() and kind_of(path) == "GGUF":
            files = source_files(source)
        else:
            home = path if path.is_dir() else path.parent
            beside = sorted([*home.iterdir(), *home.glob("*-lora/adapter_*")])
            if (home / "genai_config.json").exists():
                beside += sorted(home.glob("*/*.onnx*"))
            if kind_of(path) == "ONNX" and not any(f.name.endswith("config.json") for f in beside):
                beside += [home.parent / name for name in SMALL_FILES]
            files = [f for f in beside if f.suffix.lower() not in _NOT_STAMPED and f.name[0] != "."]
        found = ((file.name, file.stat()) for file in files if file.is_file())
        return digest([(name, status.st_size, status.st_mtime_ns) for name, status in found])


@contextmanager
def _opening(source: str) -> Iterator[Path]:
    try:
        (path := Path(source).absolute()).stat()
        yield path
    except OSError as error:
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        kind = ModelError if is_gone else OutOfReach
        raise kind(f"cannot open the model {source}: {error.strerror}") from None
