"""The size, the loss and the speed of a model, whoever quantized it."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import gguf
import numpy as np

from benchmarks.cpu.models import made, smollm
from benchmarks.quantization.peer import WINDOW
from jaxinfer.bench.measure import decode_rate, token_times, without_shortcuts
from jaxinfer.bench.perplexity import score_logits
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.cli.arguments import read_settings
from jaxinfer.converters.conversion import read_source
from jaxinfer.loader.models import TextModel
from jaxinfer.loader.quantizing import logits_of
from jaxinfer.platform.storage import digest

_ROUNDS, _PROMPT, _DECODED = 7, 16, 32


def weight_bytes(model: Path) -> int:
    """A GGUF's are those in its file."""
    if model.is_file():
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(model).tensors)
    return sum(tensor.bytes for tensor in read_checkpoint(model).tensors.values())


@contextmanager
def _loaded(model: Path) -> Iterator[TextModel]:
    limits = ["engine.max_concurrency=1", f"engine.max_context={2 * WINDOW}"]
    settings = without_shortcuts(read_settings(str(model), limits))
    with closing(TextModel(settings, compile_all=False)) as processor:
        yield processor


def mean_kl(model: Path, size: str, windows: Sequence[Sequence[int]]) -> float:
    """From the source, with all but the weights in float32, as `convert` prints it."""

    def write(path: Path) -> None:
        each = logits_of([read_source(str(smollm(size)))], windows)
        np.savez(path, *(logits for (logits,) in each))

    exact = np.load(made(f"smollm2-{size}-{digest(windows)[:8]}.npz".lower(), write)).values()
    logits = (its for (its,) in logits_of([read_source(str(model))], windows))
    comparison = score_logits(windows, zip(logits, exact, strict=True)).comparison
    assert comparison
    return comparison.mean_kl


def decode_ratio(ours: Path, theirs: Path) -> tuple[float, float]:
    """Our tokens a second, and their ratio to those on the other model: medians of turns."""
    with ExitStack() as stack:
        pair = [stack.enter_context(_loaded(model)) for model in (ours, theirs)]
        rates = [
            [decode_rate(token_times(its, _PROMPT, _DECODED + 1, 1)) for its in pair]
            for _ in range(1 + _ROUNDS)
        ][1:]  # the first compiles
    return statistics.median(a for a, _ in rates), statistics.median(a / b for a, b in rates)
