"""How well a model predicts a text, and how far its predictions are from another model's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.errors import RequestError
from jaxinfer.frontend import scoring
from jaxinfer.frontend.processor import Processor
from jaxinfer.platform.console import progress

_ROWS_AT_ONCE = 32  # of logits in float64


@dataclass(frozen=True)
class Comparison:
    baseline_perplexity: float
    mean_kl: float  # of the model from the baseline, in nats
    max_kl: float
    same_top_token: float  # the share of positions


@dataclass(frozen=True)
class Scores:
    tokens: int  # that were predicted
    perplexity: float
    comparison: Comparison | None


def score_windows(
    model: Processor, baseline: Processor | None, windows: Sequence[Sequence[int]]
) -> Scores:
    """Each window starts from an empty context, and all its tokens but the first are predicted."""
    models = [model, baseline] if baseline else [model]
    logits = ([scoring.logits(its, window[:-1], None) for its in models] for window in windows)
    return score_logits(windows, logits)


def score_logits(
    windows: Sequence[Sequence[int]], each: Iterable[Sequence[NDArray[Any]]]
) -> Scores:
    """From a model's logits for each window, followed by those of any baseline."""
    figures = []
    with progress("Scoring", len(windows)) as advance:
        for window, logits in zip(windows, each, strict=True):
            if logits[0].shape != logits[-1].shape:
                raise RequestError("the two models' vocabularies differ in size")
            for start in range(0, len(window) - 1, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                figures.append(_per_token(logits[0][rows], logits[-1][rows], window[1:][rows]))
            advance(1)
    ours, theirs, kl, same = np.hstack(figures)
    comparison = Comparison(*map(float, [np.exp(-theirs.mean()), kl.mean(), kl.max(), same.mean()]))
    return Scores(len(ours), float(np.exp(-ours.mean())), comparison if logits[1:] else None)


def _per_token(ours: NDArray[Any], theirs: NDArray[Any], targets: Sequence[int]) -> NDArray[Any]:
    q, p, actual = _log_softmax(ours), _log_softmax(theirs), (np.arange(len(ours)), targets)
    kl = (np.exp(p) * (p - q)).sum(axis=1)
    return np.stack([q[actual], p[actual], kl, q.argmax(axis=1) == p.argmax(axis=1)])


def _log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
