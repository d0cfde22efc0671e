"""The settings of each model that the GPU check runs, and the plan that a stage gives it."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.sizes import DRAFTERS, HYBRIDS, Sizes
from benchmarks.gpu.weights import with_tiled_weights
from jaxinfer.config import Layer, Settings, read_config
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.chunks import Bucket, Buckets, Chunk
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.planner import make_plan

Wanted = Callable[[Buckets], list[Bucket]]  # the last must hold whatever the others do not


def on_gpu(**values: str) -> dict[str, str]:
    """Engine settings that a rehearsal cannot have. Named kernels never fall back in silence."""
    is_cpu = find_device(0).platform == "cpu"
    return {"kernels": "reference"} if is_cpu else {"kernels": "pallas", **values}


def values_for(config: dict[str, Any], weights: str, folder: Path, **engine: Any) -> dict[str, Any]:
    (folder / "config.json").write_text(json.dumps(config))
    model = {
        "path": str(folder),
        "random_weights": True,
        "quantize": weights.replace("bf16", "none"),
    }
    engine |= on_gpu(activations="fp8" if weights == "fp8" else "auto")
    return {"model": model, "engine": engine, "context_cache": {"prefix_reuse": False}}


def settings_of(values: dict[str, Any]) -> Settings:
    return read_config(Layer("GPU check", values)).settings


def settings_for(subject: str, sizes: Sizes, folder: Path) -> Settings:
    """Qwen3-8B under load or by its weights, or a hybrid in NVFP4, or the first with a drafter."""
    engine: dict[str, Any] = {"max_concurrency": 1, "max_context": 2 * sizes.prompt}
    config, weights = sizes.config, subject
    if subject == "throughput":
        engine = {"max_concurrency": sizes.requests, "max_context": 2 * sizes.request_tokens}
        engine["kv_dtype"], weights = "fp8", "fp8"
    elif hybrid := sizes.hybrids.get(HYBRIDS[0] if subject in DRAFTERS else subject):
        config, weights, engine["max_context"] = hybrid, "nvfp4", hybrid["max_position_embeddings"]
    values = values_for(config, weights, folder, prefill_chunk=sizes.prompt, **engine)
    if subject in DRAFTERS:
        (companion := folder / "dflash2.json").write_text(json.dumps(sizes.dflash2))
        values["speculative"] = {"backend": subject, "proposal_head": "optimized"}
        values["speculative"]["model"] = "" if subject == "mtp" else str(companion)
    return settings_of(values)


def timed_buckets(buckets: Buckets) -> list[Bucket]:
    """As requests end, a batch goes through every decode bucket. Nearly all prefills are full."""
    return [*buckets.decoding(), *buckets.verifying(), buckets.generating()[-1]]


@contextmanager
def planning(wanted: Wanted = timed_buckets, *, tiled: bool = True) -> Iterator[None]:
    """Plans have only those buckets. The self-check is left to its own stage."""

    def make(*arguments: Any) -> Plan:
        plan = make_plan(*arguments)
        plan = replace(plan, buckets=_only(plan.buckets, wanted(plan.buckets)))
        return with_tiled_weights(plan) if tiled else plan

    with mock.patch.multiple("jaxinfer.loader.planning", make_plan=make, find_faults=lambda *_: {}):
        yield


def _only(buckets: Buckets, kept: list[Bucket]) -> Buckets:
    class Only(Buckets):
        def every(self) -> list[Bucket]:
            return kept

        def choose(self, chunks: Sequence[Chunk]) -> Bucket:
            return bucket if (bucket := buckets.choose(chunks)) in kept else kept[-1]

    return Only(*astuple(buckets))
