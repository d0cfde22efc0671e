"""jaxinfer's engine, decoding greedily."""

import sys
from functools import partial

from benchmarks.cpu.worker import Figures, Work, answer
from jaxinfer.bench.measure import bytes_a_step, decode_rate, token_times, without_reuse
from jaxinfer.cli.arguments import read_settings
from jaxinfer.frontend.processor import Processor
from jaxinfer.loader.models import TextModel
from jaxinfer.platform import machine


def measure(processor: Processor, work: Work) -> Figures:
    times = token_times(processor, work.prompt, work.tokens + 1, work.requests)
    decode = decode_rate(times)
    context = work.requests * (work.prompt + work.tokens / 2)
    return {
        "prefill": work.requests * work.prompt / max(row[0] for row in times),
        "decode": decode,
        "bytes a second": decode / work.requests * bytes_a_step(processor.plan, context),
        "peak memory": machine.peak_memory(),
    }


def main(path: str, threads: str) -> None:
    settings = without_reuse(read_settings(path, [f"engine.threads={threads}"]))
    processor = TextModel(settings, compile_all=True)
    answer(f"jaxinfer, {processor.plan.ops.describe()}", partial(measure, processor))


if __name__ == "__main__":
    main(*sys.argv[1:])
