"""Models with an encoder, against transformers in float32."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxinfer
from benchmarks.features.comparison import SCALES, Comparison, fresh_text, timed
from jaxinfer.multimodal.audio import RATE, read_audio

_BART, _PARAKEET = "facebook/bart-large-cnn", "nvidia/parakeet-ctc-0.6b"


def summaries() -> Iterator[Comparison]:
    """With the model's own four beams."""
    import transformers

    def ours(tokens: int) -> None:
        llm.generate(fresh_text(tokens), min_tokens=20, max_tokens=20)

    def theirs(tokens: int) -> None:
        inputs = tokenizer(fresh_text(tokens), return_tensors="pt")
        model.generate(**inputs, min_new_tokens=20, max_new_tokens=20, min_length=0)

    tokenizer = transformers.AutoTokenizer.from_pretrained(_BART)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(_BART)
    with jaxinfer.load(_BART) as llm:
        for tokens in (80 * scale for scale in SCALES):
            pair = timed(ours, tokens), timed(theirs, tokens)
            yield Comparison("A summary by BART", f"{tokens} tokens", "transformers", *pair)


def conformer(recording: Path) -> Iterator[Comparison]:
    import transformers

    def theirs(samples: np.ndarray) -> None:
        processor.batch_decode(model.generate(**processor(samples, sampling_rate=RATE)))

    processor = transformers.AutoProcessor.from_pretrained(_PARAKEET)
    model = transformers.AutoModelForCTC.from_pretrained(_PARAKEET, dtype="float32")
    speech = np.concatenate(list(read_audio(recording, None)))
    with jaxinfer.load(_PARAKEET) as llm:
        for length in (3 * scale for scale in SCALES):
            samples = np.resize(speech, length * RATE)
            pair = timed(llm.transcribe, samples), timed(theirs, samples)
            yield Comparison("Parakeet", f"{length} s", "transformers", *pair)
