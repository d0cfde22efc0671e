"""From a caller's arrays to new weights for a running model or one of its adapters."""

import logging
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from jaxinfer.converters.arrays import SOURCE, ArrayMatcher, as_files, flattened
from jaxinfer.converters.lora_config import LoraConfig
from jaxinfer.converters.peft import adapter_from
from jaxinfer.converters.safetensors.reader import Files
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.frontend.processor import Processor
from jaxinfer.models.family import REORDERED
from jaxinfer.platform.device import own_semantics
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.quantize import has_encoder, quantize

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, processor: Processor) -> None:
        self._plan, self._engine = processor.plan, processor.engine
        self._minds_rounding = processor.settings.engine.precision == "exact"

    @cached_property
    def _matcher(self) -> ArrayMatcher:
        info, tensors = self._plan.bundle.info, self._plan.bundle.tensors
        formats = {its.format for its in tensors.values() if not isinstance(its.format, Floats)}
        lacking = sorted(format.name for format in formats if not has_encoder(format))
        if lacking or REORDERED in info.config:
            raise ModelError(
                f"{info.name} holds weights in {' and '.join(lacking) or 'activation order'}, "
                "which jaxinfer cannot encode: start from load(MODEL, weights=read_weights(MODEL))"
            )
        return ArrayMatcher(info)

    def update(self, weights: Any, adapter: str | None, alpha: float | None) -> None:
        bring = partial(self._plan.weights.bring, device=self._plan.device.handle)
        files = as_files(flattened(weights), bring)
        with own_semantics():
            if adapter is not None:
                self._update_adapter(adapter, files, alpha)
            elif alpha is not None:
                raise RequestError("lora_alpha needs the name of its adapter, with adapter=")
            else:
                self._update_model(files)

    def _update_model(self, files: Files) -> None:
        held = self._plan.bundle.tensors
        if name := next((name for name in files if ".lora_" in name), None):
            raise RequestError(f"{name} belongs to a LoRA adapter: name that, with adapter=")
        # A tower that is not loaded has no use for its own.
        matched = {name: its for name, its in self._matcher.some(files).items() if name in held}
        self._mention_rounding(matched)
        changes = {name: partial(_as_held, its, held[name].format) for name, its in matched.items()}
        self._engine.update_weights(changes)

    def _update_adapter(self, name: str, files: Files, alpha: float | None) -> None:
        slots = self._engine.adapters
        is_loaded = isinstance(name, str) and name in slots.loaded
        config = (slots.get(name) if is_loaded else slots.vacancy(name)).config
        if config is None:
            config = _new_config(name, alpha)
        elif alpha not in (None, config.lora_alpha):
            raise RequestError(
                f"the adapter {name!r} has a lora_alpha of {config.lora_alpha:g}: "
                "to change that, unload it first"
            )
        lora = adapter_from(SOURCE, config, files, self._plan.bundle.info)
        lora.check_rank(SOURCE, self._plan.lora_pool.rank)
        self._engine.update_adapter(name, lora)

    def _mention_rounding(self, weights: dict[str, Weight]) -> None:
        held = self._plan.bundle.tensors
        for name, weight in weights.items() if self._minds_rounding else ():
            format = held[name].format
            if weight.shape[1:] and format.name in {"bfloat16", "float16"} - {
                weight.info.format.name
            }:
                log.warning(
                    "Updates are rounded to %s, as the model holds that. "
                    "To keep every bit, load it with weights= in their own type.",
                    format.name,
                )
                self._minds_rounding = False
                return


def _new_config(name: str, alpha: Any) -> LoraConfig:
    if alpha is None:
        raise RequestError(f"the adapter {name!r} is new, so it needs lora_alpha")
    try:
        return msgspec.convert({"lora_alpha": np.asarray(alpha).tolist()}, LoraConfig)
    except ValueError as error:
        raise RequestError(f"lora_alpha is not valid: {error}") from None


def _as_held(weight: Weight, format: Format) -> Tensor:
    """Vectors are always held in float32."""
    tensor = weight.read()
    if not isinstance(format, Floats):
        return quantize(tensor, format)
    values = tensor.parts["values"]
    return Tensor.of_floats(values.astype(format.dtype, copy=False)) if values.ndim > 1 else tensor
