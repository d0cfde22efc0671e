"""The languages of a multilingual Nemotron, which its ONNX folder does not list."""

from pathlib import Path
from typing import Any

from jaxinfer.converters.files import read_json

_PUBLISHED_COUNT = 128
# Runs of ids, by their first. A region is listed where a language has several ids.
_PUBLISHED = {
    0: "en en-GB es-ES es zh-CN",
    6: "hi ar fr de ja ru pt-BR pt ko it nl pl tr uk ro el cs hu sv da fi",
    28: "sk hr bg lt th vi",
    60: "et lv sl",
    64: "he",
    100: "fr-CA auto mt nb nn",
}


def prompt_fields(
    folder: Path, config_json: dict[str, Any], shape: tuple[int, ...]
) -> dict[str, Any]:
    """As a config.json would have them, from the shape of the matrix that takes the language."""
    count = shape[1] - config_json["encoder_config"]["hidden_size"]
    languages = read_json(folder / "processor_config.json", optional=True).get("prompt_dictionary")
    if not isinstance(languages, dict):
        runs = _PUBLISHED.items() if count == _PUBLISHED_COUNT else ()
        languages = {code: n for first, run in runs for n, code in enumerate(run.split(), first)}
    return {
        "model_type": "nemotron3_5_asr",
        "num_prompts": count,
        "prompt_intermediate_size": shape[0],
        "default_prompt_id": languages.get("auto", 0),
        "processor": config_json["processor"] | {"prompt_dictionary": languages},
    }
