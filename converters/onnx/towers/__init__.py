"""The towers of an onnxruntime-genai folder.

Exporters write their attention in too many ways to follow. So the weights are taken by their order
and their shapes, for the tower that the model's type implies.
"""

from collections.abc import Callable
from pathlib import Path

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters import towers
from jaxinfer.converters.onnx.file import file_beside
from jaxinfer.converters.onnx.genai import GENAI_CONFIG
from jaxinfer.converters.onnx.tower_config import TowerSection
from jaxinfer.converters.onnx.towers import gemma, phi, qwen
from jaxinfer.converters.onnx.towers.export import Export, Matched
from jaxinfer.converters.onnx.trace import Unexpected
from jaxinfer.errors import ModelError
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import Fields, Modality

_MATCHERS: dict[str, Callable[[Export], Matched]] = {
    "qwen2.5": qwen.match,
    "qwen3": qwen.match,
    "gemma4 vision": gemma.match_vision,
    "gemma4 audio": gemma.match_audio,
    "phi4 vision": phi.match_vision,
    "phi4 audio": phi.match_audio,
}


def with_tower(
    bundle: Bundle, folder: Path, modality: Modality, section: TowerSection, shown: Fields
) -> Bundle:
    """`shown` is what the config.json and the decoder's graph say."""
    kinds = towers.kinds_of(find_family(bundle.info.family))
    if not (kind := next((kind for kind in kinds if kind.modality == modality), None)):
        raise ModelError(
            f"{folder}: the {modality} model of a {bundle.info.family} is not supported"
        )
    path = file_beside(folder / GENAI_CONFIG, section.files[0])
    try:
        export = Export(kind, folder / GENAI_CONFIG, section, shown, bundle.tokenizer_json)
        tower, weights = _MATCHERS[kind.name](export)
    except (Unexpected, LookupError, ArithmeticError) as error:
        raise ModelError(f"{path} is no {kind.name} tower: {error}") from None
    return towers.with_tower(bundle, tower.config, weights)
