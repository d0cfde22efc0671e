"""Which files make up an ONNX model."""

from dataclasses import dataclass
from pathlib import Path

from jaxinfer.converters.locating import USUAL_GRAPHS
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.genai import GENAI_CONFIG, GenAI, read_genai_config
from jaxinfer.converters.onnx.graph import Stage
from jaxinfer.converters.onnx.speech_config import SpeechConfig
from jaxinfer.errors import ModelError


@dataclass(frozen=True)
class Folder:
    path: Path  # where the config and the tokenizer are
    stages: list[Stage]
    genai: GenAI | SpeechConfig | None

    @property
    def name(self) -> str:
        return self.path.resolve().name


def open_folder(path: Path, overlay: str | None) -> Folder:
    """From a folder, its genai_config.json or a graph. Hubs keep graphs one folder down."""
    home = path if path.is_dir() else path.parent
    is_graph = path.suffix.lower() == ".onnx" and not path.is_dir()
    if (home / GENAI_CONFIG).exists():
        genai = read_genai_config(home / GENAI_CONFIG, overlay)
        if is_graph and path.name not in dict(genai.stages):
            if isinstance(genai, SpeechConfig):
                raise ModelError(f"{path} is not among the graphs of the speech model in {home}")
            return Folder(home, [Stage(path)], genai)
        stages = [Stage(file_beside(home / GENAI_CONFIG, n), to) for n, to in genai.stages]
        return Folder(home, stages, genai)
    if overlay:
        raise ModelError(f"model.overlay is set, but {home} has no {GENAI_CONFIG}")
    graphs = (
        [path] if is_graph else sorted(p for p in home.iterdir() if p.suffix.lower() == ".onnx")
    )
    chosen = [graph for graph in graphs if graph.name in USUAL_GRAPHS][:1] or graphs
    if len(chosen) != 1:
        raise ModelError(f"{home} has several graphs: name one, such as {graphs[0]}")
    for folder in (home, home.parent):
        if (folder / "config.json").exists():
            return Folder(folder, [Stage(chosen[0])], None)
    raise ModelError(f"{chosen[0]} needs a {GENAI_CONFIG} or a config.json beside it")
