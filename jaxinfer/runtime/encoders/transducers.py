"""Greedy decoding of an encoder's frames, within the program: CTC, RNNT and TDT."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer.layers.forward_context import LayerContext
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


class Asked(NamedTuple):
    """Of one sound's frames."""

    start: Any
    stop: Any
    blank_penalty: Any


def _choose(logits: Array, blank: int, penalty: Array) -> tuple[Array, Array]:
    """The likeliest token and its log-probability, along the last axis."""
    logprobs = jax.nn.log_softmax(logits.at[..., blank].add(-penalty))
    return logprobs.argmax(axis=-1), logprobs.max(axis=-1)


def collapse(blank: int, logits: Array, previous: Array, asked: Asked) -> tuple[Emitted, Array]:
    """CTC, on one sound. Also gives the last frame's token."""
    (ids, logprobs), frames = _choose(logits, blank, asked.blank_penalty), jnp.arange(len(logits))
    is_inside = (asked.start <= frames) & (frames < asked.stop)
    is_new = ids != jnp.where(frames == asked.start, previous, jnp.roll(ids, 1))
    is_emitted = is_inside & is_new & (ids != blank)
    (places,) = jnp.nonzero(is_emitted, size=len(frames))
    ends = lax.cummin(jnp.where(is_inside & is_new, frames, asked.stop), reverse=True)
    lengths = jnp.append(ends[1:], asked.stop) - frames
    emitted = Emitted(is_emitted.sum(), ids[places], places, lengths[places], logprobs[places])
    return emitted, ids[asked.stop - 1]


def begin(predictor: Predictor, blank: int, step: LayerContext) -> Predicted:
    """Of one sound."""
    states = jnp.zeros((1, predictor.config.layers, 2, predictor.config.hidden_size))
    predictions, states = predictor(jnp.array([blank], jnp.int32), states, step)
    return Predicted(predictions[0], states[0], jnp.int32(0))


def transduce(
    predictor: Predictor,
    blank: int,
    max_symbols: int,
    frames: Array,
    carried: Predicted,
    asked: Asked,
    step: LayerContext,
) -> tuple[Emitted, Predicted]:
    """RNNT, or TDT if the predictor has durations, on a row for each sound.

    A blank always takes at least one frame, as does the last of `max_symbols` on one.
    """
    durations, rows = jnp.array(predictor.config.durations, jnp.int32), jnp.arange(len(frames))
    zero = jnp.zeros(len(rows), jnp.int32)

    def predict(is_token: Array, token: Array, before: Any) -> Any:
        return jax.tree.map(
            partial(jax.vmap(jnp.where), is_token), predictor(token, before[1], step), before
        )

    def advance(state: Any) -> Any:
        frame, symbols, predicted, out = state
        logits = predictor.join(frames[rows, frame], predicted[0], step)
        of_tokens, of_durations = jnp.split(logits, [logits.shape[1] - len(durations)], axis=1)
        token, logprob = _choose(of_tokens, blank, asked.blank_penalty)
        taken = durations[of_durations.argmax(axis=1)] if len(durations) else zero
        is_token = (is_going := frame < asked.stop) & (token != blank)
        found = token, frame, jnp.maximum(taken, 1), logprob
        written = (all.at[rows, out.total].set(x) for all, x in zip(out[1:], found, strict=True))
        out = Emitted(out.total + is_token, *written)
        moved = is_going * jnp.maximum(taken, ~is_token | (symbols + 1 >= max_symbols))
        predicted = lax.cond(
            is_token.any(), partial(predict, is_token, token), lambda same: same, predicted
        )
        return frame + moved, jnp.where(moved > 0, 0, symbols + 1), predicted, out

    zeros = jnp.zeros((len(rows), frames.shape[1] * max_symbols), jnp.int32)
    none = Emitted(zero, zeros, zeros, zeros, zeros.astype(jnp.float32))
    start = asked.start + carried.skipped, zero, carried[:2], none
    frame, _, predicted, out = lax.while_loop(lambda s: (s[0] < asked.stop).any(), advance, start)
    return out, Predicted(predicted[0], predicted[1], frame - asked.stop)
