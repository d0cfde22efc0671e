"""One stage of the GPU check, in a process of its own. Its last line is its figures, as JSON."""

import faulthandler
import json
import signal
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu import engine, kernels, timeline
from benchmarks.gpu.sizes import Sizes, sizes_for
from benchmarks.gpu.subjects import on_gpu, planning, settings_for, settings_of
from benchmarks.rounds import time_rounds
from jaxinfer.bench.measure import Workload, measure_loaded, measure_throughput, token_times
from jaxinfer.config import Settings
from jaxinfer.loader.models import TextModel
from jaxinfer.loader.planning import plan_for
from jaxinfer.ops import AttentionParams, Needs, select_backend
from jaxinfer.platform.device import find_device
from jaxinfer.quant.kv import KV_FORMATS
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.self_check.miniature import Subject
from jaxinfer.self_check.process import Verdict, run_apart
from jaxinfer.self_check.trial import try_kernels
from jaxinfer.spec_decode.runner import runner_for

_SAMPLING = SamplingParams(temperature=0.6, top_k=20, top_p=0.95)  # as Qwen3's authors advise


def _compile(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    """Into the cache, from which the timed stage loads."""
    runner_for(plan := plan_for(settings)).prepare()
    return {"buckets": [str(bucket) for bucket in plan.buckets.every()]}


def _self_check(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    """Anything but a pass in a process of its own fails the stage."""
    plan = plan_for(settings)
    trial = partial(try_kernels, Subject.of(plan, settings.engine, {}), plan.ops)
    verdict, reason = run_apart(trial, plan.device)
    if verdict is not Verdict.PASSED:
        raise AssertionError(f"{verdict}: {reason}")
    return {"kernels": plan.ops.describe()}


def _throughput(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    with closing(TextModel(settings, compile_all=True)) as processor:
        tokens = sizes.request_tokens
        figures = measure_throughput(processor, tokens, tokens, sizes.requests, _SAMPLING)
        return asdict(figures) | {"kernels": processor.plan.ops.describe()}


def _model(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    """The profiler comes after the timing, as it turns CUDA graphs off."""
    work, began = Workload(sizes.prompt, sizes.decoded, 1, 1, repeat=3), time.perf_counter()
    with closing(TextModel(settings, compile_all=True)) as processor:
        figures = asdict(measure_loaded(processor, work, time.perf_counter() - began))
        phases = [("decode", 1, 32), ("prefill", sizes.prompt, 1)]
        for name, prompt, steps in phases if "--profile" in sys.argv else []:
            launches = timeline.record(partial(token_times, processor, prompt, steps, 1))
            print(f"The kernels of {name}:\n{timeline.summary(launches, steps)}")
    return figures


def _rounds(settings: Settings, sizes: Sizes) -> dict[str, Any]:
    return time_rounds(settings, repeat=sizes.decoded)


_OF_MODELS = {"compile": _compile, "self-check": _self_check, "throughput": _throughput}
_OF_MODELS |= {"model": _model, "rounds": _rounds}


def run(kind: str, subject: str, sizes: Sizes, folder: Path) -> dict[str, Any]:
    if kind == "transformers":
        from benchmarks.gpu import transformers_peer

        return transformers_peer.measure(sizes)
    if kind == "engine":
        return engine.try_model(subject, folder)
    if kind in _OF_MODELS:
        with planning():
            return _OF_MODELS[kind](settings_for(subject, sizes, folder), sizes)

    device = find_device(0)
    if kind == "limits":
        return kernels.limits(sizes) | {"device": device.name}
    if kind == "sweep":
        from benchmarks.gpu.sweep import sweep
        from jaxinfer.ops.pallas.tuning import Tuning

        sweep(Tuning.of(device), sizes)
        return {}
    needs = Needs(attention=[(sizes.config["head_dim"], AttentionParams(KV_FORMATS["bf16"], 0.1))])
    ops = select_backend(settings_of({"engine": on_gpu()}).engine, device, needs)
    return {"bytes_per_s": kernels.attention_bytes_per_s(ops, sizes, sizes.attention_rows)}


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a stage that is stopped was
    with tempfile.TemporaryDirectory() as scratch:
        figures = run(sys.argv[1], sys.argv[2], sizes_for("--rehearse" in sys.argv), Path(scratch))
    print(json.dumps(figures))
