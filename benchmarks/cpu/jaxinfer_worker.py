"""jaxinfer's engine, decoding greedily, with no drafts and no prefix caching."""

import math
import sys
from functools import partial

from benchmarks.cpu.worker import Figures, Work, answer
from jaxinfer.bench.measure import bytes_a_step, decode_rate, token_times, without_shortcuts
from jaxinfer.cli.arguments import read_settings
from jaxinfer.frontend.processor import Processor
from jaxinfer.layers.weights import declared_weights
from jaxinfer.loader.models import TextModel
from jaxinfer.platform import machine
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.planner import active_shares


def operations_a_token(plan: Plan) -> float:
    """In the products with weights, but for the head's, which only a prompt's last token meets."""
    declared = declared_weights(plan.model)
    return sum(
        2 * share * math.prod(weight.stacked_shape)
        for name, share in active_shares(plan.model).items()
        if len((weight := declared[name]).axes) > 1 and "vocabulary" not in weight.axes
    )


def measure(processor: Processor, work: Work) -> Figures:
    times = token_times(processor, work.prompt, work.tokens + 1, work.requests)
    prefill = work.requests * work.prompt / max(row[0] for row in times)
    decode = decode_rate(times)
    context = work.requests * (work.prompt + work.tokens / 2)
    return {
        "prefill": prefill,
        "operations a second": prefill * operations_a_token(processor.plan),
        "decode": decode,
        "bytes a second": decode / work.requests * bytes_a_step(processor.plan, context),
        "peak memory": machine.peak_memory(),
    }


def main(path: str, threads: str) -> None:
    settings = without_shortcuts(read_settings(path, [f"engine.threads={threads}"]))
    processor = TextModel(settings, compile_all=True)
    answer(f"jaxinfer, {processor.plan.ops.describe()}", partial(measure, processor))


if __name__ == "__main__":
    main(*sys.argv[1:])
