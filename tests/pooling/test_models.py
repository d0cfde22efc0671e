"""Each family and format that pools, on random weights, against sentence-transformers."""

import shutil
from functools import cache

import numpy as np
import pytest
import transformers
from gguf import PoolingType
from sentence_transformers import CrossEncoder, SentenceTransformer

import jaxinfer
from jaxinfer.converters.gguf.header import read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.text.tokenizer import Tokenizer
from tests.support import poolers
from tests.support.poolers import EMBEDDERS, TEXTS, save_yes_or_no
from tests.support.tiny import edit_json

PAIRS = [("a query", text) for text in TEXTS]


def exactly(source, **more):
    return jaxinfer.load(source, engine={"precision": "exact"}, **more)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return cache(lambda *given: poolers.save_embedder(tmp_path_factory.mktemp("embed"), *given))


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(embedder, name):
    oracle = SentenceTransformer(str(embedder(name)))
    with exactly(embedder(name)) as llm:
        assert_close(llm.embed(TEXTS), oracle.encode(TEXTS))
        assert_close(llm.embed(TEXTS, prompt_name="query"), oracle.encode_query(TEXTS))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "yes or no"])
def test_scores(tmp_path, family):
    if family == "yes or no":
        poolers.save_yes_or_no(tmp_path)
    else:
        poolers.save_classifier(tmp_path, family, ["relevant"])
    with exactly(tmp_path) as llm:
        assert_close(llm.rerank("a query", TEXTS), CrossEncoder(str(tmp_path)).predict(PAIRS))


def test_a_pair_is_cut_as_in_sentence_transformers(poolers):
    sizes = [0, 20, 78, 79, 80, 157, 200]
    pairs = [("a b " * (m // 2) + "c " * (m % 2), "d " * n) for m in sizes for n in sizes]
    with exactly(poolers["rerank"]) as llm:
        ours = [its["relevant"] for its in llm.classify(pairs, truncate=True)]
        assert_close(ours, CrossEncoder(str(poolers["rerank"])).predict(pairs))
        huge = llm.rerank("a " * 20_000, ["b " * 30_000] * 100, truncate=True)
        assert_close(huge, llm.rerank("a " * 78, ["b " * 79]).repeat(100))


def test_a_template_keeps_its_ending_when_a_pair_is_cut(tmp_path):
    with exactly(save_yes_or_no(tmp_path)) as llm:
        cut = llm.rerank("a " * 500, ["b", "b " * 900], truncate=True)
        assert_close(cut[:1], llm.rerank("a " * 141, ["b"]))
        assert_close(cut[1:], llm.rerank("a " * 71, ["b " * 71]))


@pytest.mark.parametrize(
    ("family", "problem"), [("distilbert", "multi_label_classification"), ("qwen3", None)]
)
def test_labels(tmp_path, family, problem):
    poolers.save_classifier(tmp_path, family, ["z", "a", "m"], problem_type=problem)
    expected = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(TEXTS)
    with exactly(tmp_path) as llm:
        for ours, theirs in zip(llm.classify(TEXTS), expected, strict=True):
            assert ours == pytest.approx({its["label"]: its["score"] for its in theirs}, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "mode", "kind"),
    [
        ("bert", "mean", PoolingType.MEAN),
        ("nomic", "mean", PoolingType.MEAN),
        ("modernbert", "cls", PoolingType.CLS),
        ("qwen3", "lasttoken", PoolingType.LAST),
    ],
)
def test_a_gguf_embeds_as_its_source(embedder, tmp_path, name, mode, kind):
    folder = embedder(name, mode) if name == "bert" else embedder(name)
    path = poolers.save_pooling_gguf(folder, tmp_path / "model.gguf", kind)
    with exactly(path) as llm:
        assert_close(llm.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))


def test_a_gguf_reranks_unless_it_has_lost_part_of_its_head(tmp_path):
    for family in ("modernbert", "distilbert", "bert"):
        folder = poolers.save_classifier(tmp_path / family, family, ["relevant"])
        poolers.save_pooling_gguf(folder, tmp_path / f"{family}.gguf", PoolingType.RANK)
    for family in ("modernbert", "distilbert"):
        with exactly(tmp_path / f"{family}.gguf") as llm:
            expected = CrossEncoder(str(tmp_path / family)).predict(PAIRS)
            assert_close(llm.rerank("a query", TEXTS), expected)
    with pytest.raises(jaxinfer.Error, match=r"lacks the tensor cls\.weight of its head"):
        jaxinfer.load(tmp_path / "bert.gguf")


def test_wordpiece_gives_the_ids_that_llama_cpp_gives(data):
    path = data / "vocab" / "ggml-vocab-bert-bge.gguf"
    tokenizer = Tokenizer(read_vocabulary(read_header(path)).tokenizer_json)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts[:-1], lines, strict=True):
        assert tokenizer.encode(text) == [int(token) for token in line.split()], repr(text)


@pytest.mark.filterwarnings("ignore")  # torch's, about tracing
@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert"])
def test_an_onnx_graph_embeds_and_must_compute_what_its_config_says(embedder, tmp_path, name):
    folder = shutil.copytree(embedder(name), tmp_path / "model")
    graph = poolers.export_onnx(folder, folder / "onnx" / "model.onnx")
    with exactly(graph) as llm:
        assert_close(llm.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))
    edit_json(folder / "config.json", hidden_act="relu", hidden_activation="relu")
    with pytest.raises(jaxinfer.Error, match=r"another input to layers\.0\.mlp\.down_proj"):
        jaxinfer.load(graph)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["xlm-roberta", "nomic", "qwen3", "gemma"])
def test_the_other_families_embed_from_onnx(embedder, tmp_path, name):
    folder = shutil.copytree(embedder(name), tmp_path / "model")
    with exactly(poolers.export_onnx(folder, folder / "onnx" / "model.onnx")) as llm:
        assert_close(llm.embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_graph_reranks(tmp_path):
    poolers.save_classifier(tmp_path, "bert", ["relevant"])
    kind = transformers.AutoModelForSequenceClassification
    with exactly(poolers.export_onnx(tmp_path, tmp_path / "onnx" / "model.onnx", kind)) as llm:
        assert_close(llm.rerank("a query", TEXTS), CrossEncoder(str(tmp_path)).predict(PAIRS))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_what_would_change_the_vectors_is_refused(embedder, tmp_path, file, change, message):
    edit_json((folder := shutil.copytree(embedder("bert"), tmp_path / "copy")) / file, **change)
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(folder)


def test_a_change_of_pooling_is_not_hidden_by_the_cache(embedder, tmp_path):
    folder = shutil.copytree(embedder("nomic"), tmp_path / "copy")
    exactly(folder).close()
    edit_json(folder / "1_Pooling/config.json", pooling_mode="cls")
    expected = SentenceTransformer(str(folder)).encode(TEXTS[:1])
    for llm in (exactly(folder), exactly(embedder("nomic"), pooling={"mode": "cls"})):
        with llm:
            assert_close(llm.embed(TEXTS[:1]), expected)
