"""Estimates of how long it takes to move blocks, or to compute their tokens again."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from jaxinfer.config.loading import read_config_text
from jaxinfer.errors import ConfigError

log = logging.getLogger(__name__)

Amount = Annotated[float, Meta(ge=0)]
_Q32 = 2**32


class Transfer(Struct, frozen=True):
    batch_ns: Amount
    operation_ns: Amount
    ns_per_byte_q32: Amount


class Transfers(Struct, frozen=True):
    d2h: Transfer
    h2d: Transfer
    d2d: Transfer


class Prefill(Struct, frozen=True):
    chunk_ns: Amount
    token_ns_q32: Amount
    attention_pair_ns_q32: Amount


@dataclass(frozen=True)
class Costs:
    """All in nanoseconds."""

    transfers: Transfers
    prefill: Prefill
    block_bytes: int
    chunk_tokens: int

    @staticmethod
    def guess(is_cpu: bool, weight_bytes: float, block_bytes: int, chunk_tokens: int) -> "Costs":
        """From round figures for a few cores, or for a data-centre GPU on PCIe."""
        link, memory, token = (0.2, 0.2, 5e-3) if is_cpu else (0.1, 1e-3, 3e-6)  # each for a byte
        there, here = (Transfer(0, 30e3, rate * _Q32) for rate in (link, memory))
        prefill = Prefill(0, max(20e3, token * weight_bytes) * _Q32, 0)
        return Costs(Transfers(there, there, here), prefill, block_bytes, chunk_tokens)

    def moving(self, way: Transfer, blocks: int) -> float:
        by_bytes = blocks * self.block_bytes * way.ns_per_byte_q32 / _Q32
        return max(way.batch_ns + blocks * way.operation_ns, by_bytes) if blocks else 0

    def computing(self, start: int, end: int) -> float:
        tokens, pairs = end - start, (end - start) * (start + end + 1) / 2
        scaled = tokens * self.prefill.token_ns_q32 + pairs * self.prefill.attention_pair_ns_q32
        return tokens / self.chunk_tokens * self.prefill.chunk_ns + scaled / _Q32


class _ModelPrefill(Struct):
    coefficients: Prefill
    model_id: str | None = None


class _Machine(Struct):
    hardware_class: str
    transfer: Transfers | None = None
    prefill: list[_ModelPrefill] = []


class _Presets(Struct):
    schema_version: Literal[2, 3]
    artifact_type: Literal["ninfer_context_cost_presets"]
    machines: list[_Machine]


def with_presets(costs: Costs, path: Path, device: str, platform: str, model: str) -> Costs:
    try:
        machines = msgspec.json.decode(read_config_text(path), type=_Presets).machines
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"context_cache.cost_presets: {path} is not valid: {error}") from None
    by_class = {re.sub(r"-sm\d+$", "", _slug(m.hardware_class)): m for m in machines}
    if (machine := by_class.get(_slug(device)) or by_class.get(platform)) is None:
        log.warning("%s has no hardware_class %r or %r", path, _slug(device), platform)
        return costs
    by_model = {entry.model_id: entry.coefficients for entry in machine.prefill}
    prefill = by_model.get(model) or by_model.get(None) or costs.prefill
    return replace(costs, transfers=machine.transfer or costs.transfers, prefill=prefill)


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", name.lower()))
