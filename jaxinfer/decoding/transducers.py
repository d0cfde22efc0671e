"""Greedy decoding of an encoder's frames, within the program: CTC, RNNT and TDT."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.layers.step import Pass
from jaxinfer.models.parakeet import Predictor


class Emitted(NamedTuple):
    """For each token. Only the first `total` are real."""

    total: Any
    ids: Any
    frames: Any
    lengths: Any  # in frames
    logprobs: Any


class Predicted(NamedTuple):
    """What a transducer carries from one stretch of frames to the next."""

    prediction: Array
    states: Array
    skipped: Array  # the frames of the next that the last token has taken


class Rules(NamedTuple):
    blank: int
    blank_penalty: Array
    max_symbols: int  # of one frame


def _choose(logits: Array, rules: Rules) -> tuple[Array, Array]:
    """The likeliest token and its log-probability, along the last axis."""
    logprobs = jax.nn.log_softmax(logits.at[..., rules.blank].add(-rules.blank_penalty))
    return logprobs.argmax(axis=-1), logprobs.max(axis=-1)


def collapse(logits: Array, previous: Array, span: Array, rules: Rules) -> tuple[Emitted, Array]:
    """CTC, on the frames from `span[0]` up to `span[1]`. Also gives the last one's token."""
    (ids, logprobs), frames = _choose(logits, rules), jnp.arange(len(logits))
    is_inside = (span[0] <= frames) & (frames < span[1])
    is_new = ids != jnp.where(frames == span[0], previous, jnp.roll(ids, 1))
    is_emitted = is_inside & is_new & (ids != rules.blank)
    (places,) = jnp.nonzero(is_emitted, size=len(frames))
    ends = lax.cummin(jnp.where(is_inside & is_new, frames, span[1]), reverse=True)
    lengths = jnp.append(ends[1:], span[1]) - frames
    emitted = Emitted(is_emitted.sum(), ids[places], places, lengths[places], logprobs[places])
    return emitted, ids[span[1] - 1]


def begin(predictor: Predictor, blank: int, step: Pass) -> Predicted:
    states = jnp.zeros((predictor.config.layers, 2, predictor.config.hidden_size))
    return Predicted(*predictor(jnp.int32(blank), states, step), jnp.int32(0))


def transduce(
    predictor: Predictor, frames: Array, carried: Predicted, span: Array, rules: Rules, step: Pass
) -> tuple[Emitted, Predicted]:
    """RNNT, or TDT if the predictor has durations. A blank always takes at least one frame."""
    durations = jnp.array(predictor.config.durations, jnp.int32)

    def advance(state: Any) -> Any:
        frame, symbols, (prediction, states), out = state
        logits = predictor.join(frames[frame], prediction, step)
        token, logprob = _choose(logits[: len(logits) - len(durations)], rules)
        taken = durations[logits[-len(durations) :].argmax()] if len(durations) else jnp.int32(0)
        is_token = token != rules.blank
        row = token, frame, jnp.maximum(taken, 1), logprob
        written = (column.at[out.total].set(x) for column, x in zip(out[1:], row, strict=True))
        out = Emitted(out.total + is_token, *written)
        moved = jnp.maximum(taken, ~is_token | (symbols + 1 >= rules.max_symbols))
        predicted = lax.cond(
            is_token, lambda: predictor(token, states, step), lambda: (prediction, states)
        )
        return frame + moved, jnp.where(moved > 0, 0, symbols + 1), predicted, out

    most = len(frames) * rules.max_symbols
    zeros = jnp.zeros(most, jnp.int32)
    none = Emitted(jnp.int32(0), zeros, zeros, zeros, jnp.zeros(most))
    start = span[0] + carried.skipped, jnp.int32(0), carried[:2], none
    frame, _, (prediction, states), out = lax.while_loop(lambda s: s[0] < span[1], advance, start)
    return out, Predicted(prediction, states, frame - span[1])
