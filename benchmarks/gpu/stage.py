"""One stage of the GPU check, in a process of its own. Its last line is its figures, as JSON."""

import json
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu import kernels, timeline
from benchmarks.gpu.sizes import DRAFTERS, HYBRIDS, Sizes, sizes_for
from benchmarks.rounds import time_rounds
from jaxinfer.assembly import plan_for
from jaxinfer.config import Layer, Settings, read_config
from jaxinfer.config.keys import replace
from jaxinfer.config.schema import Engine
from jaxinfer.device import find_device
from jaxinfer.measure import Workload, measure_loaded, token_times, without_reuse
from jaxinfer.ops import Attending, Needs, select_backend
from jaxinfer.pipeline import Pipeline
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.runtime.programs import Programs


def _kernels() -> Literal["auto", "pallas"]:
    """By name on a GPU, so that a kernel that fails its check fails the stage."""
    return "auto" if find_device(0).platform == "cpu" else "pallas"


def _settings(sizes: Sizes, folder: str, subject: str) -> Settings:
    """The subject is a hybrid in NVFP4 at its whole context, a drafter, or Qwen3-8B's weights."""
    if subject in DRAFTERS:
        return _with_drafter(_settings(sizes, folder, HYBRIDS[0]), sizes, folder, subject)
    if config := sizes.hybrids.get(subject):
        weights, context = "nvfp4", config["max_position_embeddings"]
    else:
        config, weights, context = sizes.config, subject.replace("bf16", "none"), 2 * sizes.prompt
    Path(folder, "config.json").write_text(json.dumps(config))
    model = {"path": folder, "random_weights": True, "quantize": weights}
    engine = {"max_concurrency": 1, "max_context": context, "prefill_chunk": sizes.prompt}
    values = {"model": model, "engine": engine | {"kernels": _kernels()}}
    return read_config(Layer("GPU check", values)).settings


def _with_drafter(settings: Settings, sizes: Sizes, folder: str, backend: str) -> Settings:
    (companion := Path(folder, "dflash2.json")).write_text(json.dumps(sizes.dflash2))
    asked = {"backend": backend, "model": "" if backend == "mtp" else str(companion)}
    asked["proposal_head"] = "optimized"
    return replace(settings, {f"speculative.{key}": value for key, value in asked.items()})


def _model(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    """With where the time of a decode step and of a prefill goes."""
    work = Workload(sizes.prompt, sizes.decoded, depth=1, requests=1, repeat=3)
    with closing(Pipeline(without_reuse(settings), compile_all=False)) as pipeline:
        figures = asdict(measure_loaded(pipeline, work, load_s=0))
        for name, prompt, steps in [("decode", 1, 32), ("prefill", sizes.prompt, 1)]:
            launches = timeline.record(partial(token_times, pipeline, prompt, steps, 1))
            figures[f"{name}_kernels"] = timeline.summary(launches, steps)
    return figures


def run(stage: str, subject: str, sizes: Sizes, folder: str) -> Any:
    if stage == "transformers":
        from benchmarks.gpu import transformers_peer

        return transformers_peer.measure(sizes)
    if stage == "model":
        return _model(_settings(sizes, folder, subject), sizes)
    if stage == "rounds":
        return time_rounds(_settings(sizes, folder, subject), repeat=sizes.decoded)
    if stage == "compile":
        plan = plan_for(_settings(sizes, folder, subject))
        buckets = plan.buckets.generating()
        timed = [buckets[0], *plan.buckets.verifying(), buckets[-1]]
        return [Programs(plan).workspace_bytes(bucket) for bucket in timed]

    device = find_device(0)
    if stage == "limits":
        return kernels.limits(sizes) | {"device": device.name}
    if stage == "sweep":
        from benchmarks.gpu.sweep import sweep
        from jaxinfer.ops.pallas.tuning import Tuning

        return sweep(Tuning(device.multiprocessors), sizes)
    needs = Needs(attention=[(sizes.config["head_dim"], Attending(KV_FORMATS["bf16"], 0.1))])
    ops = select_backend(Engine(kernels=_kernels()), device, needs)
    return kernels.attention_bytes_per_s(ops, sizes, sizes.attention_rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        figures = run(sys.argv[1], sys.argv[2], sizes_for("--rehearse" in sys.argv), scratch)
    print(json.dumps(figures))
