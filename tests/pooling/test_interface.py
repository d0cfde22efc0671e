"""Embedding, reranking and classifying from Python and the command line."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxinfer
from tests.support.poolers import TEXTS


@pytest.fixture(scope="module")
def embedder(poolers):
    with jaxinfer.load(poolers["embed"], engine={"precision": "exact"}) as llm:
        yield llm


def test_a_vector_does_not_depend_on_its_company(embedder):
    texts = [f"{n} " * (n % 50) for n in range(400)]
    together = embedder.embed(iter(texts))
    assert (together.shape, together.dtype) == ((400, 64), np.float32)
    with ThreadPoolExecutor(8) as threads:
        apart = np.concatenate(list(threads.map(lambda text: embedder.embed([text]), texts)))
    np.testing.assert_allclose(together, apart, atol=1e-5)
    assert embedder.embed([]).shape == (0, 64)


def test_fewer_dimensions_are_normalized_again(embedder):
    first = embedder.embed(TEXTS)[:, :8]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=8), expected, atol=1e-6)


def test_a_long_text_is_cut_only_when_asked(embedder, poolers):
    with pytest.raises(jaxinfer.Error, match=r"text 1 has 202 tokens, .* at most 160"):
        embedder.embed(["a", "a " * 200])
    expected = embedder.embed(["a " * 158])
    np.testing.assert_array_equal(embedder.embed(["a " * 10**6], truncate=True), expected)
    with jaxinfer.load(
        poolers["embed"], engine={"precision": "exact"}, pooling={"truncate": True}
    ) as llm:
        np.testing.assert_array_equal(llm.embed(["a " * 200]), expected)
        with pytest.raises(jaxinfer.Error, match="202 tokens"):
            llm.embed(["a " * 200], truncate=False)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one text", {}, "must be a list of strings"),
        (["a", 2], {}, r"texts\[1\] must be a string"),
        (["a", "\ud800"], {}, "text 1 is not valid Unicode"),
        (["a"], {"dimensions": 65}, "from 1 to 64"),
        (["a"], {"prompt_name": "other"}, "must be one of query, document"),
    ],
)
def test_mistakes(embedder, texts, options, message):
    with pytest.raises(jaxinfer.Error, match=message):
        embedder.embed(texts, **options)


def test_the_wrong_task_names_the_right_one(embedder, llm, poolers):
    for attempt in (
        lambda: embedder.generate("a"),
        lambda: embedder.rerank("a", ["b"]),
        lambda: embedder.classify(["a"]),
        lambda: embedder.transcribe(np.zeros(16000, "f")),
    ):
        with pytest.raises(jaxinfer.Error, match="is an embedding model: use embed"):
            attempt()
    with pytest.raises(jaxinfer.Error, match=r"cannot embed\. It generates text"):
        llm.embed(["a"])
    with pytest.raises(jaxinfer.Error, match=r"engine\.kv_dtype is set, but embedding"):
        jaxinfer.load(poolers["embed"], engine={"kv_dtype": "int8"})


def test_the_command_prints_a_line_for_each_text(command, embedder, poolers, tmp_path, monkeypatch):
    expected = embedder.embed(["a b", "", "c"], dimensions=4, prompt_name="query")
    flags = "--dimensions=4", "--prompt-name=query", "--set=engine.precision=exact"
    assert command("convert", poolers["embed"], tmp_path / "out")[0] == 0
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa b\r\n\r\nc\r\n")))
    for source in ([poolers["embed"]], [tmp_path / "out", "a b", "", "c"]):
        status, out, _ = command("embed", *source, *flags)
        assert status == 0
        np.testing.assert_allclose(list(map(json.loads, out.splitlines())), expected, atol=1e-6)
    assert "64 dimensions from up to 160 tokens" in command("inspect", poolers["embed"])[1]
    assert command("compile", poolers["embed"], flags[2])[0] == 0
    assert command("run", poolers["embed"], "hi")[0] == 2
