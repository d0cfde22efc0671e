"""Models with an encoder, against transformers in float32."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxinfer
from benchmarks.features.comparison import SCALES, Comparison, Timed, fresh_text, timed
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


def pictures() -> Iterator[Comparison]:
    """Qwen3.5-0.8B's tower with random weights, before a tiny decoder. Each input is new."""
    import torch
    import transformers

    from tests.support import vision
    from tests.support.tiny import edit_json

    def asking(kind: str, source: Any) -> list[dict[str, Any]]:
        return [{"role": "user", "content": [{"type": kind, kind: source}]}]

    def frames(count: int, side: int) -> list[Any]:
        return [vision.picture(side, side, next(seeds)) for _ in range(count)]

    def on_picture(side: int) -> float:
        return timed(llm.generate, asking("image", *frames(1, side)), max_tokens=1)()

    def on_video(seconds: int) -> float:
        film = vision.film(frames(5 * seconds, 192), codec="mpeg4", pixels="yuv420p")
        return timed(llm.generate, asking("video", film), max_tokens=1)()

    def theirs(inputs: dict[str, Any]) -> Timed:
        tensors = {name: torch.tensor(values) for name, values in inputs.items()}
        return timed(model.generate, **tensors, max_new_tokens=1)

    tower = {"depth": 12, "hidden_size": 768, "num_heads": 12, "intermediate_size": 3072}
    with tempfile.TemporaryDirectory() as scratch:
        folder, seeds = vision.save_seeing(Path(scratch), "qwen3_5", **tower), itertools.count()
        sizes = {"shortest_edge": 4000, "longest_edge": 2**20}
        edit_json(folder / "preprocessor_config.json", size=sizes)
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        with jaxinfer.load(folder, model={"vision": True}) as llm:
            for side in (200, 640):  # ten times the area
                inputs = vision.processed_image(folder, asking("image", ""), *frames(1, side))
                pair = partial(on_picture, side), theirs(inputs)
                yield Comparison("A picture", f"{side} by {side}", "transformers", *pair)
            for seconds in SCALES:
                videos = [(np.stack(frames(5 * seconds, 192)), 5)]
                (inputs,) = vision.processed([(folder, asking("video", ""), [], videos)])
                pair = partial(on_video, seconds), theirs(inputs)
                yield Comparison("A video", f"{seconds} s", "transformers", *pair)
