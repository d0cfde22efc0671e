"""CTC, RNNT and TDT against transformers' classes, on tiny random weights and real ones."""

import functools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import jaxinfer
from jaxinfer.runtime.executables import ExecutableCache
from tests.support.speech import (
    BLANK,
    CONFORMERS,
    RATE,
    babble,
    conformer_class,
    save_conformer,
    save_whisper,
    spoken_words,
)
from tests.support.tiny import edit_json

pytestmark = pytest.mark.usefixtures("hasty")

SOUND = babble(4.567)
FRAME = 0.08


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: save_conformer(tmp_path_factory.mktemp(kind), kind))


def load(folder, kernels="auto", **speech):
    return jaxinfer.load(folder, engine={"precision": "exact", "kernels": kernels}, speech=speech)


@torch.no_grad()
def heard_by_oracle(folder, kind, sound, blank_penalty=0.0, most=None, **options):
    """Each token, with its frame."""
    model = conformer_class(kind).from_pretrained(folder).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(sound, sampling_rate=RATE, return_tensors="pt")
    (model.ctc_head if "ctc" in kind else model.joint.head).bias[BLANK] -= blank_penalty
    if "ctc" in kind:
        runs = groupby(enumerate(model.generate(**inputs)[0].tolist()), lambda pair: pair[1])
        return [(id, next(run)[0]) for id, run in runs if id != BLANK]
    if "tdt" in kind:
        options["suppress_tokens"] = list(range(BLANK + 1, BLANK + 6))  # the durations
    model.max_symbols_per_step = most or model.max_symbols_per_step
    out = model.generate(**inputs, max_new_tokens=1000, **options)
    assert out.sequences.shape[1] <= 1000, "transformers' TDT can stay on one frame for ever"
    pairs = zip(out.sequences[0, 1:].tolist(), out.durations[0].cumsum(0).tolist(), strict=False)
    return [(id, frame) for id, frame in pairs if id != BLANK]


def ids_of(transcript):
    return [id for segment in transcript.segments for id in segment.token_ids]


def assert_as_oracle(transcript, expected):
    assert len({id for id, _ in expected}) > 3
    assert ids_of(transcript) == [id for id, _ in expected]
    first = np.cumsum([0] + [len(segment.token_ids) for segment in transcript.segments[:-1]])
    starts = [segment.start for segment in transcript.segments]
    assert starts == pytest.approx([expected[n][1] * FRAME for n in first])


@pytest.mark.parametrize("kind", CONFORMERS)
def test_tokens_and_times_are_transformers(saved, kind):
    with load(saved(kind)) as llm:
        for penalty in (0, 1.5):
            expected = heard_by_oracle(saved(kind), kind, SOUND, penalty)
            assert_as_oracle(llm.transcribe(SOUND, blank_penalty=penalty), expected)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(saved(kind))
        out = llm.transcribe(SOUND, blank_penalty=penalty, timestamps="word")
        assert out.text == tokenizer.decode([id for id, _ in expected]).strip()
        assert [word.text for word in out.words] == out.text.split()
        assert out.duration == len(SOUND) / RATE


@contextmanager
def held(engine, count):
    """Keeps the engine from stepping until so many stretches are waiting."""
    is_held, may_go = threading.Event(), threading.Event()
    engine._post(lambda: is_held.set() or may_go.wait())
    is_held.wait()
    try:
        yield
        deadline = time.monotonic() + 60
        while engine.usage.waiting < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        may_go.set()


@pytest.mark.parametrize("kind", CONFORMERS)
def test_sounds_that_share_steps_are_heard_as_by_transformers(saved, kind):
    sounds = [babble(seconds, seed) for seed, seconds in enumerate([4.5, 3.9, 5.1, 7.3, 5.4])]
    asked = list(zip(sounds, [1.5, 0, 1, 0.5, 2], strict=True))
    with load(saved(kind)) as llm, ThreadPoolExecutor(5) as pool:
        with held(engine := llm._loaded.engine, 5):
            outs = [pool.submit(llm.transcribe, x, blank_penalty=penalty) for x, penalty in asked]
        for out, (sound, penalty) in zip(outs, asked, strict=True):
            assert_as_oracle(out.result(), heard_by_oracle(saved(kind), kind, sound, penalty))
        assert engine.counters.rows >= engine.counters.steps + 3
        assert engine.counters.generated_tokens == sum(len(ids_of(out.result())) for out in outs)


def test_streams_at_different_places_share_a_step_in_their_own_languages(tmp_path):
    folder = save_conformer(tmp_path, kind := "nemotron3_5_asr")
    edit_json(folder / "processor_config.json", prompt_dictionary={"de": 9, "fr": 3, "auto": 5})
    with load(folder) as llm, ThreadPoolExecutor(2) as pool:
        early = llm.transcribe_stream(np.split(SOUND, [2 * RATE]), language="de")
        pieces, before = [next(early)], (engine := llm._loaded.engine).counters
        with held(engine, 2):
            rest, late = pool.submit(list, early), pool.submit(llm.transcribe, SOUND, language="fr")
        for own, prompt in [(pieces + rest.result(), 9), ([late.result()], 3)]:
            expected = heard_by_oracle(folder, kind, SOUND, prompt_ids=torch.tensor([prompt]))
            assert [id for piece in own for id in ids_of(piece)] == [id for id, _ in expected]
        assert 0 < before.rows == before.steps
        assert engine.counters.rows > engine.counters.steps


def test_closing_fails_what_is_waiting_and_what_comes_later(saved):
    with load(saved("parakeet_ctc")) as llm, ThreadPoolExecutor(2) as pool:
        with held(engine := llm._loaded.engine, 0):
            waiting = pool.submit(llm.transcribe, SOUND)
            while not engine.usage.waiting:
                time.sleep(0.01)
            engine.stop("the model has been closed")
        for fails in (waiting.result, lambda: llm.transcribe(SOUND)):
            with pytest.raises(jaxinfer.Error, match="has been closed"):
                fails()


@pytest.mark.parametrize("kind", ["parakeet_tdt", "nemotron_asr_streaming"])
def test_on_plain_xla(saved, kind):
    with load(saved(kind), "reference") as llm:
        assert_as_oracle(llm.transcribe(SOUND), heard_by_oracle(saved(kind), kind, SOUND))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["parakeet-ctc-0.6b", "parakeet-tdt-0.6b-v3"])
def test_a_real_parakeet_says_what_transformers_does(name, jfk):
    folder = snapshot_download(f"nvidia/{name}", allow_patterns=["*.json", "model.safetensors"])
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = conformer_class(name[:12].replace("-", "_")).from_pretrained(folder, dtype="float32")
    out = model.generate(**processor(jfk, sampling_rate=RATE))
    (expected,) = processor.batch_decode(getattr(out, "sequences", out), skip_special_tokens=True)
    assert len(spoken_words(expected)) == 22
    with load(folder) as llm:
        assert llm.transcribe(jfk).text == expected.strip()
    with jaxinfer.load(folder, model={"quantize": "int8"}) as llm:
        assert spoken_words(llm.transcribe(np.tile(jfk, 9)).text) == spoken_words(expected) * 9


@pytest.mark.parametrize("kind", [CONFORMERS[0], "whisper"])
def test_a_warm_start_builds_no_model_until_it_must_compile(saved, warm, tmp_path, kind):
    with load(folder := save_whisper(tmp_path) if kind == "whisper" else saved(kind)) as llm:
        expected = llm.transcribe(babble(2))
    with warm(), load(folder) as llm:
        assert llm.transcribe(babble(2)) == expected
    with mock.patch.object(ExecutableCache, "_load", return_value=None), load(folder) as llm:
        assert llm.transcribe(babble(2)) == expected


def test_max_symbols_per_step(saved):
    folder, kind = saved("parakeet_rnnt"), "parakeet_rnnt"
    expected = heard_by_oracle(folder, kind, SOUND, 1, most=1)
    assert expected != heard_by_oracle(folder, kind, SOUND, 1)
    with load(folder, max_symbols_per_step=1, blank_penalty=1) as llm:
        assert_as_oracle(llm.transcribe(SOUND), expected)


def chunks_of(sound, seed):
    cuts = np.random.default_rng(seed).integers(len(sound), size=len(sound) // 3000)
    return np.split(sound, np.sort(cuts))


@pytest.mark.parametrize(("chunk", "lookahead"), [(None, 3), ("160ms", 1)])
def test_streaming_equals_one_pass(saved, chunk, lookahead):
    kind, sound, fed = "nemotron_asr_streaming", babble(13.21, seed=1), []
    expected = heard_by_oracle(saved(kind), kind, sound, num_lookahead_tokens=lookahead)
    with load(saved(kind), **{"chunk": chunk} if chunk else {}) as llm:
        assert_as_oracle(whole := llm.transcribe(sound), expected)
        chunks = (fed.append(len(x)) or x for x in chunks_of(sound, 0))
        pieces = [(piece, sum(fed)) for piece in llm.transcribe_stream(chunks)]
        assert llm.transcribe(np.zeros(3 * RATE, "f")).text == ""
    assert "".join(piece.text for piece, _ in pieces) == whole.text
    assert [id for piece, _ in pieces for id in ids_of(piece)] == ids_of(whole)
    assert pieces[0][1] < 2 * RATE


@torch.no_grad()
def test_a_long_sound_is_heard_in_windows_with_context(saved):
    folder, sound, samples = saved("parakeet_ctc"), babble(7.5, seed=2), round(FRAME * RATE)
    model = conformer_class("parakeet_ctc").from_pretrained(folder).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    padded = torch.tensor(sound)[None]
    emphasized = torch.cat([padded[:, :1], padded[:, 1:] - 0.97 * padded[:, :-1]], 1)
    mel, frames = extractor._torch_extract_fbank_features(emphasized)[:, : len(sound) // 160], []
    for first in range(0, len(sound) // samples, 25):
        window = mel[:, 8 * (start := max(0, first - 10)) : 8 * (first + 25 + 5)]
        window = (window - window.mean(1, keepdim=True)) / (window.std(1, keepdim=True) + 1e-5)
        frames += model(window).logits[0, first - start :][:25].argmax(1).tolist()
    with load(folder, chunk="2s", left_context="800ms", right_context="400ms") as llm:
        assert ids_of(llm.transcribe(sound)) == [id for id, _ in groupby(frames) if id != BLANK]
        streamed = [id for x in llm.transcribe_stream(chunks_of(sound, 1)) for id in ids_of(x)]
        assert streamed == ids_of(llm.transcribe(sound))
        for quiet in (np.zeros(0, "f"), np.zeros(3 * RATE, "f"), sound[:100]):
            assert llm.transcribe(quiet).text == ""
        with pytest.raises(jaxinfer.Error, match="translation is for Whisper"):
            llm.transcribe(sound, task="translate")
        with pytest.raises(jaxinfer.Error, match="only transcribes"):
            llm.generate("Hello")


def test_a_language_prompts_the_encoder(tmp_path):
    folder = save_conformer(tmp_path, kind := "nemotron3_5_asr")
    expected = heard_by_oracle(folder, kind, SOUND, prompt_ids=torch.tensor([9]))
    assert expected != heard_by_oracle(folder, kind, SOUND)
    edit_json(folder / "processor_config.json", prompt_dictionary={"de-DE": 9, "auto": 5})
    with load(folder) as llm:
        assert_as_oracle(llm.transcribe(SOUND, language="de_de"), expected)
        with pytest.raises(jaxinfer.Error, match="'fr' is not one of auto, de-DE"):
            llm.transcribe(SOUND, language="fr")


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("parakeet_ctc", {"speech": {"max_symbols_per_step": 2}}, "is for transducers"),
        ("parakeet_ctc", {"speech": {"chunk": "1ms"}}, "at least 80 ms"),
        ("parakeet_ctc", {"engine": {"kv_dtype": "int8"}}, "engine.kv_dtype is set"),
        ("nemotron_asr_streaming", {"speech": {"right_context": "1s"}}, "sees only its chunk"),
    ],
)
def test_a_setting_that_would_not_act_is_refused(saved, kind, settings, message):
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(saved(kind), **settings)
