"""One server with models of every task, and the routes of those that pool."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from jaxinfer.config import file_layer
from jaxinfer.loader.catalog import read_catalog
from tests.serve.conftest import refused, serving
from tests.support.poolers import TEXTS
from tests.support.scripted import HELLO

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def several(poolers, scripted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    (folder / "config.toml").write_text(f"""
        engine = {{ precision = "exact", max_concurrency = 2, max_context = 512 }}
        pooling.normalize = true
        logging.request_jsonl = "events.jsonl"
        [models]
        e = {{ path = "{poolers["embed"]}" }}
        "broken.1" = {{ path = "./missing" }}
        r = {{ path = "{poolers["rerank"]}", pooling.truncate = true }}
        c = {{ path = "{poolers["classify"]}", server.unload_after = "300ms" }}
        chat = {{ path = "{scripted}" }}
        ids = {{ path = "{poolers["embed"]}", pooling.allow_token_ids = true }}
    """)
    with serving(folder / "config.toml", folder / "log") as started:
        yield started


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=300)


def statuses(server):
    return {card.id: card.status for card in server.client().models.list()}


def test_models_load_on_first_use(several):
    assert list(statuses(several)) == ["e", "broken.1", "r", "c", "chat", "ids"]
    assert set(statuses(several).values()) == {"unloaded"}
    with ThreadPoolExecutor(4) as clients:
        answers = clients.map(lambda _: post(several, "/v1/embeddings", input="a"), range(4))
        assert [answer.json()["model"] for answer in answers] == ["e"] * 4
    assert [id for id, status in statuses(several).items() if status != "unloaded"] == ["e"]
    assert several.metric('model_loads_total{model="e"}') == 1
    several.wait_until('requests_total{model="e",route="/v1/embeddings",status="200"}', 4)
    events = map(json.loads, several.log.with_name("events.jsonl").read_text().splitlines())
    assert {its["model"] for its in events if its["event"].startswith("request")} == {"e"}


@pytest.mark.parametrize("format", ["float", openai.omit])  # which is base64
def test_embeddings(several, poolers, format):
    oracle, client = SentenceTransformer(str(poolers["embed"])), several.client()
    client._strict_response_validation = format == "float"
    made = client.embeddings.create(model="e", input=TEXTS * 30, encoding_format=format)
    assert [its.index for its in made.data] == list(range(150))
    np.testing.assert_allclose(
        [d.embedding for d in made.data], oracle.encode(TEXTS * 30), atol=1e-4
    )
    assert made.usage.prompt_tokens == 30 * sum(map(len, oracle.tokenizer(TEXTS)["input_ids"]))
    (short,) = client.embeddings.create(
        model="e", input="a", dimensions=8, encoding_format=format
    ).data
    expected = oracle.encode("a", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(short.embedding, expected, atol=1e-4)


def test_token_ids_need_the_operators_leave(several):
    assert "check_embedding_ctx_length=False" in post(several, "/v1/embeddings", input=[[5]]).text
    expected = post(several, "/v1/embeddings", input="a").json()["data"]
    for ids in ([0, 5, 2], [[0, 5, 2]]):
        assert post(several, "/v1/embeddings", model="ids", input=ids).json()["data"] == expected
    assert post(several, "/v1/embeddings", model="ids", input=[10**6]).status_code == 400


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank"])
def test_reranking(several, poolers, route):
    texts = [*TEXTS, "long " * 99]
    scores = CrossEncoder(str(poolers["rerank"])).predict([("a query", text) for text in texts])
    documents = [{"text": texts[0]}, *texts[1:]]
    body = {"query": "a query", "documents": documents, "return_documents": True}
    assert post(several, route, **body, top_n=5).json()["results"] == [
        {
            "index": n,
            "relevance_score": pytest.approx(scores[n], abs=1e-4),
            "document": {"text": texts[n]},
        }
        for n in np.argsort(-scores)[:5]
    ]
    cut = post(several, route, query="a", documents=["b c", "b d e"], max_tokens_per_doc=1).json()
    assert cut["usage"]["total_tokens"] == 10


def test_a_classifier_unloads_when_it_is_idle_and_comes_back(several, poolers):
    (top,) = transformers.pipeline("text-classification", str(poolers["classify"]))("a fox")
    for loads in (1, 2):
        (row,) = post(several, "/classify", model="c", input="a fox").json()["data"]
        assert (row["label"], max(row["probs"])) == (
            top["label"],
            pytest.approx(top["score"], abs=1e-4),
        )
        several.wait_until('model_loaded{model="c"}', 0)
        assert several.metric('model_loads_total{model="c"}') == loads


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", "a " * 200]},
            "text 1 has 202 tokens, but embed takes at most 160",
        ),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "the most is 2048"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, "task is not supported"),
        ("/v1/embeddings", {"input": "a", "model": "r"}, "/v1/rerank"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "model": "e"}, "/v1/embeddings"),
        ("/v1/rerank", {"query": "a", "documents": ["b " * 200], "truncate": False}, "204 tokens"),
        ("/v1/chat/completions", {"messages": HI, "model": "e"}, "/v1/embeddings"),
    ],
)
def test_mistakes(several, route, body, message):
    answer = post(several, route, **body)
    assert answer.status_code == 400
    assert message in answer.json()["error"]["message"]


def test_the_wrong_task_loads_nothing(several):
    assert "generates text" in post(several, "/v1/embeddings", model="chat", input="a").text
    assert statuses(several)["chat"] == "unloaded"


def test_an_unknown_name_opens_nothing_but_gets_a_model_on_messages(several, scripted):
    with refused(openai.NotFoundError, "model_not_found"):
        several.client().chat.completions.create(model=str(scripted), messages=HI)
    reply = several.anthropic().messages.create(model="claude-x", max_tokens=99, messages=HI)
    assert reply.content[-1].text == HELLO


def test_one_that_fails_harms_no_other(several):
    for _ in range(2):
        answer = post(several, "/v1/embeddings", model="broken.1", input="a")
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "model_unavailable")
        assert "missing" in answer.text
    assert statuses(several)["broken.1"] == "failed"
    assert post(several, "/v1/embeddings", model="e", input="a").is_success
    assert httpx.get(f"{several.url}/health").is_success


def test_sections_are_defaults_for_the_models_that_can_use_them(poolers, tiny, tmp_path):
    (path := tmp_path / "config.toml").write_text(f"""
        model = {{ path = "{tiny}", quantize = "int8" }}
        engine = {{ max_context = 4096, kv_dtype = "float32", threads = 1 }}
        pooling.truncate = true
        models.own = {{ path = "{tiny}", engine.threads = 2 }}
        models.embed.path = "{poolers["embed"]}"
    """)
    default, own, embed = (entry.settings() for entry in read_catalog(file_layer(path))[1])
    assert [its.model.quantize for its in (default, own, embed)] == ["int8", None, None]
    assert [its.engine.threads for its in (default, own, embed)] == [1, 2, 1]
    assert (own.engine.kv_dtype, own.engine.max_context, own.pooling.truncate) == (
        "float32",
        None,
        False,
    )
    assert (embed.engine.kv_dtype, embed.pooling.truncate) == (None, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models.a = {}", "models.a.path is not set"),
        ("models.a = { path = 'x/y', engine.thread = 1 }", "did you mean engine.threads"),
        (
            "models.a = { path = 'x/y', server.port = 1 }",
            "server.port, which is the whole server's",
        ),
        ("models.a = 'x/y'", "a table for each model"),
        (
            "models.a.path = 'x/y'\nmodel.vision = true",
            "model.vision is set, but model.path is not",
        ),
        ("models.a.path = 'x/y'\ndistributed.parallel.tp = 2", "runs on one device"),
    ],
)
def test_a_mistake_in_a_table_ends_the_start(command, tmp_path, text, message):
    (tmp_path / "config.toml").write_text(text)
    status, _, error = command("serve", tmp_path / "config.toml")
    assert status == 2
    assert message in error


def test_arguments_name_more_models(command, tiny, monkeypatch):
    found = []
    monkeypatch.setattr("jaxinfer.serve.server.serve", lambda _, entries: found.extend(entries))
    assert command("serve", tiny, "me/v1.5", "/models/b.Q8_0.gguf", "--quantize=int8")[0] == 0
    assert [entry.name for entry in found] == [None, "me/v1.5", "b.Q8_0"]
    assert {entry.written.model.quantize for entry in found} == {"int8"}
    assert "two models would be called 'b'" in command("serve", tiny, "/a/b", "/c/b")[2]
