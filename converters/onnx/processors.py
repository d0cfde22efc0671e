"""The processors of onnxruntime-extensions, in the terms of transformers' files.

Each is a list of steps, and one that a model's processor does not have is refused. These attributes
are not read, as they leave what a model was trained on as it is: those of decoding, of the order of
channels and of axes, of padding, and of audio at 8 kHz, which are resampled here.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.converters.files import read_json
from jaxinfer.errors import ModelError
from jaxinfer.models.processors import CLIP, other_than
from jaxinfer.models.tower import Fields, table


class _Step(NamedTuple):
    renamed: Mapping[str, str] = {}  # attributes that act, with transformers' names
    fixed: Mapping[str, Any] = {}  # those that may have no other value
    defaults: Mapping[str, Any] = {}


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_CUBIC = {"interpolation": "CUBIC"}
_DECODING = dict.fromkeys(["DecodeImage", "ConvertRGB", "Permute3D"], _Step())
_COLOURS = _DECODING | {
    "Rescale": _Step(_same("rescale_factor"), defaults={"do_normalize": False}),
    "Normalize": _Step(
        {"mean": "image_mean", "std": "image_std"}, defaults=CLIP | {"do_normalize": True}
    ),
}
_QWEN = _COLOURS | {
    "Resize": _Step(
        _same("min_pixels max_pixels patch_size merge_size height width smart_resize"),
        _CUBIC,
        {"min_pixels": 56 * 56, "max_pixels": 16384 * 28 * 28},
    ),
    "PatchImage": _Step(_same("patch_size temporal_patch_size merge_size")),
}
_SOUND = dict.fromkeys(
    ["AudioDecoder", "AudioDecoderEx"], _Step(fixed={"target_sample_rate": 16_000})
)
_GEMMA_MEL = """sampling_rate frame_length_ms hop_length_ms min_frequency max_frequency preemphasis
    fft_overdrive mel_floor per_bin_mean per_bin_stddev"""
_PHI_MEL = {"stft_normal/frame_length": 400, "stft_normal/win_fn": "hamming"}
_PHI_MEL |= {"stft_normal/n_fft": 512, "stft_normal/hop_length": 160, "stft_normal/hann_win": None}
_PHI_MEL |= {"logmel/n_fft": 512, "logmel/n_mel": 80}
_PHI_MEL |= {"audio_compression_rate": 8, "qformer_compression_rate": 1}
_WHISPER_MEL = {"n_fft": 400, "hop_length": 160, "frame_length": 400, "win_fn": "hann"}
_STEPS: dict[str, dict[str, _Step]] = {
    "qwen2.5": _QWEN,
    "qwen3": _QWEN,
    "gemma4 vision": _DECODING
    | {"Gemma4ImageTransform": _Step(_same("max_soft_tokens pooling_kernel_size"))},
    "phi4 vision": _COLOURS
    | {
        "Phi4VisionDynamicPreprocess": _Step(
            {"dynamic_hd": "dynamic_hd", "dyhd_base_resolution": "size"}
        ),
        "Phi4VisionProcessor": _Step({"dyhd_base_resolution": "size"}, _CUBIC),
    },
    "gemma4 audio": _SOUND
    | {
        "Gemma4LogMel": _Step(_same(_GEMMA_MEL)),
        "Gemma4Audio": _Step(_same(_GEMMA_MEL), {"type": "log_mel"}),
    },
    "phi4 audio": _SOUND | {"Phi4AudioEmbed": _Step(fixed=_PHI_MEL)},
    "whisper": _SOUND
    | dict.fromkeys(["STFTNorm", "LogMelSpectrum"], _Step(fixed=_WHISPER_MEL | {"hann_win": None})),
}


def read_processor(path: Path, kind: str) -> Fields:
    """`kind` is that of a tower, or `whisper`."""
    fields: Fields = {}
    for name, attributes in _operations(read_json(path)):
        if (step := _STEPS[kind].get(name)) is None:
            raise ModelError(f"{path}: the step {name!r:.200} is not supported for {kind}")
        if _is_hann(attributes.get("hann_win")):
            del attributes["hann_win"]
        if other := other_than(step.fixed, attributes):
            raise ModelError(f"{path}: {name} is not supported with {other}")
        stated = {ours: attributes[own] for own, ours in step.renamed.items() if own in attributes}
        fields |= {**step.defaults, **stated}
    if "height" in fields and not fields.get("smart_resize"):
        fields["fixed_size"] = fields["height"], fields.get("width")
    return fields


def _operations(content: Fields) -> Iterator[tuple[str, Fields]]:
    steps = table(content, "processor").get("transforms")
    steps = steps or table(content, "feature_extraction").get("sequence")
    for step in steps if isinstance(steps, list) else ():
        operation = table(step, "operation") if isinstance(step, dict) else {}
        yield str(operation.get("type")), table(operation, "attrs")


def _is_hann(window: Any) -> bool:
    if not (isinstance(window, list) and all(isinstance(x, int | float) for x in window)):
        return False
    return len(window) == 400 and np.allclose(window, np.hanning(401)[:-1], atol=1e-4)
