"""The edits that the host works out, applied by the device, against transformers' processors."""

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxinfer.ops.sampling import SamplingRow
from jaxinfer.sampling import logits as shaping
from jaxinfer.sampling.metadata import BANNED, SamplingMetadata
from jaxinfer.sampling.params import Biases, SamplingParams
from jaxinfer.sampling.sampler import Sampler

VOCABULARY, ENDS = 900, [3, 5]
RANDOM = np.random.default_rng(0)
PROMPT = [*range(100, 800), *RANDOM.integers(6, size=30).tolist()]  # more than one call's edits
REPLY = RANDOM.integers(9, size=25).tolist()
LOGITS = RANDOM.standard_normal(VOCABULARY, np.float32)
SETTINGS = [
    SamplingParams(repetition_penalty=1.3),
    SamplingParams(presence_penalty=0.7, frequency_penalty=-0.2),
    SamplingParams(logit_bias=Biases({2: 4.0, 899: -100.0})),
    SamplingParams(min_tokens=7),
    *(SamplingParams(no_repeat_ngram_size=size) for size in (1, 2, 3)),
    SamplingParams(
        0, 0, 1, 0, 0, 0.5, 0.5, 0.8, 3, 12, Biases({1: -2.0, 2: 3.0, 101: 1.0, 850: 1.0})
    ),
]


def expected(params, reply):
    processors = transformers.LogitsProcessorList()
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        processors.append(transformers.SequenceBiasLogitsProcessor(biases))
    processors.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(params.no_repeat_ngram_size))
    processors.append(
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, ENDS)
    )
    scores = processors(torch.tensor([PROMPT + reply]), torch.tensor(LOGITS[None]))[0].numpy()
    counts = np.bincount(reply, minlength=VOCABULARY)  # by OpenAI's formula
    return scores - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty


def edited(metadata):
    logits = np.tile(LOGITS, (len(metadata), 1))
    for table in shaping.pack_edits(metadata, len(metadata)):
        logits = jax.jit(shaping.edit)(logits, table)
    return np.where(np.asarray(logits) < BANNED / 2, -np.inf, logits)


def test_every_setting_in_one_batch_at_every_step():
    samplers = [Sampler(params, PROMPT, ENDS) for params in SETTINGS]
    for length, token in enumerate(REPLY):
        for row, params in zip(
            edited([sampler.metadata() for sampler in samplers]), SETTINGS, strict=True
        ):
            np.testing.assert_allclose(row, expected(params, REPLY[:length]), atol=2e-6)
        for sampler in samplers:
            sampler.accept(token)


def test_a_fork_keeps_a_history_of_its_own():
    one = Sampler(SETTINGS[-1], PROMPT, ENDS)
    other = one.fork()
    for a, b in zip(REPLY, REPLY[::-1], strict=True):
        one.accept(a), other.accept(b)
    for row, reply in zip(
        edited([one.metadata(), other.metadata()]), [REPLY, REPLY[::-1]], strict=True
    ):
        np.testing.assert_allclose(row, expected(SETTINGS[-1], reply), atol=2e-6)


@pytest.mark.parametrize("vocabulary", [33, 64])
def test_a_mask_acts_on_its_own_row(vocabulary):
    metadata = [
        SamplingMetadata(SamplingRow()),
        SamplingMetadata(SamplingRow(), mask=np.uint32([0x80000002, 1])),
    ]
    masked = shaping.mask(np.zeros((2, vocabulary)), shaping.pack_masks(metadata, 2, vocabulary))
    assert [np.flatnonzero(row == 0).tolist() for row in masked] == [
        list(range(vocabulary)),
        [1, 31, 32],
    ]


@pytest.mark.parametrize("last_n", [0, 1, 40, -1])
def test_repeat_last_n_bounds_all_three_penalties_as_in_llama_cpp(last_n):
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sampler = Sampler(SamplingParams(**penalties, repeat_last_n=last_n), PROMPT).fork()
    for token in REPLY:
        sampler.accept(token)
    window = (PROMPT + REPLY)[::-1][: None if last_n < 0 else last_n]
    edits = sampler.metadata().edits
    assert {e["token"]: (e["penalty"], e["shift"]) for e in edits if e["shift"]} == {
        token: (1.5, -0.5 - 0.25 * window.count(token)) for token in window
    }
    assert (edits["penalty"][edits["shift"] == 0] == 1).all()
