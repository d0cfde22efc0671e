"""Published models against sentence-transformers and transformers."""

import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from sentence_transformers import CrossEncoder, SentenceTransformer

import jaxinfer

MINILM, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LARGER = ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2", MULTILINGUAL]
TEXTS = ["Hello, world", "  Naïve Café 你好 привет 🙂\t[SEP] ", "", "I loathe this film. " * 12]
LONG = " ".join(f"Line {n} of a text that is too long." for n in range(99))


def load(name, precision="exact", **more):
    try:
        hf_hub_download(name, "config.json")
    except (HfHubHTTPError, LocalEntryNotFoundError):
        pytest.skip(f"the hub does not provide {name}")
    return jaxinfer.load(name, engine={"precision": precision}, **more)


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.exhaustive(when=lambda name: name in LARGER)
@pytest.mark.parametrize("name", [MINILM, *LARGER])
def test_vectors_alone_and_in_a_batch_at_each_precision(name):
    with load(name) as llm:
        expected = SentenceTransformer(name).encode(texts := [*TEXTS, LONG])
        np.testing.assert_allclose(llm.embed(texts, truncate=True), expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(llm.embed(texts[1:2]), expected[1:2], rtol=0, atol=1e-4)
    for quantize, least in [("none", 0.999), ("int8", 0.99)]:
        with load(name, "fast", model={"quantize": quantize}) as llm:
            assert cosines(llm.embed(texts, truncate=True), expected).min() > least


def test_a_published_onnx_graph():
    with load(ONNX) as llm:
        expected = SentenceTransformer(MINILM).encode(TEXTS)
        np.testing.assert_allclose(llm.embed(TEXTS), expected, rtol=0, atol=1e-4)


def test_scores():
    with load(name := "cross-encoder/ms-marco-MiniLM-L6-v2") as llm:
        expected = CrossEncoder(name).predict([("a bad film", text) for text in [*TEXTS, LONG]])
        ours = llm.rerank("a bad film", [*TEXTS, LONG], truncate=True)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.exhaustive
def test_labels():
    with load(name := "distilbert/distilbert-base-uncased-finetuned-sst-2-english") as llm:
        expected = transformers.pipeline("text-classification", name, top_k=None)(TEXTS)
        for ours, theirs in zip(llm.classify(TEXTS), expected, strict=True):
            assert ours == pytest.approx({its["label"]: its["score"] for its in theirs}, abs=1e-4)
