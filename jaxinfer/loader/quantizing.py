"""`jaxinfer convert` for a model that is to be quantized: its texts, and the loss that results."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters import conversion
from jaxinfer.converters.locating import origin_of
from jaxinfer.converters.quantizing.layerwise import Layerwise, Windows, on_the_host, runnable
from jaxinfer.converters.quantizing.quantizer import Quantizer
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.platform.console import progress
from jaxinfer.platform.storage import digest
from jaxinfer.quant.gptq import Matrix
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.windows import windows_of

_WINDOW, _MEASURED_TOKENS, _FEWEST_TOKENS = 512, 2048, 32
_HELD_OUT = 0.1  # of a calibration text, if there is no other to measure on
_CHARACTERS_PER_TOKEN = 16  # more than any text needs


@dataclass(frozen=True)
class Recipe:
    bits: float | None  # or else the format is `model.quantize`
    calibration: str | None
    calibration_tokens: int
    text: str | None  # to measure on

    def windows(self, bundle: Bundle) -> tuple[Windows, Windows]:
        """To calibrate on, and to measure on. Each has one token more than is run."""
        if self.calibration is None and self.text is None:
            return [], []
        size, bos = min(_WINDOW, runnable(bundle).trained_context), bundle.info.bos_token_id
        calibration = _token_ids(bundle, "--calibrate", self.calibration, self.calibration_tokens)
        measured = _token_ids(bundle, "--text", self.text, _MEASURED_TOKENS)
        if not measured:
            held = min(_MEASURED_TOKENS, int(_HELD_OUT * len(calibration)))
            calibration, measured = calibration[:-held], calibration[-held:]
        every = windows_of(calibration, bos, None, min(size, self.calibration_tokens))
        count = min(len(every), max(1, self.calibration_tokens // size))
        spread = [every[n * len(every) // count] for n in range(count)]
        return spread, windows_of(measured, bos, _MEASURED_TOKENS, size)


def _token_ids(bundle: Bundle, flag: str, text: str | None, needed: int) -> list[int]:
    """Of a text far longer than is needed, only even excerpts are tokenized."""
    if text is None:
        return []
    if bundle.tokenizer_json is None:
        raise ModelError(f"{flag} needs a tokenizer, and {bundle.info.name} has none")
    each, count = _CHARACTERS_PER_TOKEN * _WINDOW, 1 + (needed + _MEASURED_TOKENS) // _WINDOW
    if len(text) > each * count:
        text = "".join(text[at : at + each] for at in np.arange(count) * len(text) // count)
    if len(ids := Tokenizer(bundle.tokenizer_json).encode(text)) < _FEWEST_TOKENS:
        raise RequestError(f"{flag} needs at least {_FEWEST_TOKENS} tokens, and got {len(ids)}")
    return ids


def convert(model: Model, out: Path, recipe: Recipe) -> tuple[Bundle, Bundle, Windows]:
    """Writes a checkpoint. Gives that, its source, and the windows to compare them on."""
    source: Bundle
    measured: Windows

    def read() -> Bundle:
        nonlocal source, measured
        conversion.require_vacant(out)
        source = conversion.read_model(replace(model, quantize=None))
        calibration, measured = recipe.windows(source)
        scratch = next(p for p in Path(os.path.realpath(out)).parents if p.exists())
        quantizer = Quantizer(source, [window[:-1] for window in calibration], scratch)
        if recipe.bits is None:
            result = quantizer.to_format(str(model.quantize))
        else:
            result = quantizer.to_bits(recipe.bits)
        if calibration:  # whose matrices wait in `scratch` until the last of them is done
            conversion.require_room(result, out, copies=2)
        return result

    origin = origin_of(model)
    if recipe.bits or recipe.calibration:
        origin = replace(origin, options=digest(origin.options, recipe))
    conversion.save(read, origin, out)
    return read_checkpoint(out), source, measured


def logits_of(bundles: list[Bundle], windows: Windows) -> Iterator[tuple[Matrix, ...]]:
    """Each one's, for each window but its last token. All but the weights are in float32."""
    runner, inputs = Layerwise(bundles[0]), [window[:-1] for window in windows]
    with on_the_host(), progress("Measuring the loss", len(bundles) * runner.depth) as advance:
        yield from zip(*(runner.logits(its, inputs, advance) for its in bundles), strict=True)
