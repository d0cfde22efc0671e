"""Quantizing to an average size, or on a text, or both."""

import logging
from functools import cached_property
from pathlib import Path

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters.quantizing.budget import Budget, Rung, allocate, column_importance
from jaxinfer.converters.quantizing.calibration import calibrated
from jaxinfer.converters.quantizing.formats import Formats, named_formats, rounded
from jaxinfer.converters.quantizing.layerwise import Windows, obstacle, on_the_host
from jaxinfer.converters.quantizing.sensitivity import (
    Fisher,
    measure_fisher,
    random_windows,
)

log = logging.getLogger(__name__)


class Quantizer:
    """Of one float model, whose sensitivity is measured once for all sizes."""

    def __init__(self, bundle: Bundle, calibration: Windows, scratch: Path) -> None:
        """`calibration` may be empty. `scratch` is a folder with room for a result."""
        self._bundle, self._calibration, self._scratch = bundle, calibration, scratch

    def to_format(self, name: str) -> Bundle:
        return self._packed(named_formats(self._bundle, name), {})

    def to_bits(self, bits: float) -> Bundle:
        spare = self._budget.spare_bytes(bits)  # which refuses too few before any work
        return self._packed(allocate(self._ladders, spare), self._fisher)

    def _packed(self, formats: Formats, fisher: dict[str, Fisher]) -> Bundle:
        importances = {name: column_importance(its) for name, its in fisher.items()}
        if self._calibration:
            return calibrated(self._bundle, formats, importances, self._calibration, self._scratch)
        return rounded(self._bundle, formats, importances)

    @cached_property
    def _budget(self) -> Budget:
        return Budget(self._bundle)

    @cached_property
    def _ladders(self) -> dict[str, list[Rung]]:
        return self._budget.ladders(self._fisher)

    @cached_property
    def _fisher(self) -> dict[str, Fisher]:
        if reason := obstacle(self._bundle):
            log.warning(
                "The sensitivity of %s is not measured, as %s. Its matrices get similar widths.",
                self._bundle.info.name,
                reason,
            )
            return {}
        with on_the_host():
            return measure_fisher(self._bundle, random_windows(self._bundle))
