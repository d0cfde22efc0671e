"""Each protocol's pictures, on a server whose model runs in a worker."""

import base64

import httpx
import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

import jaxinfer
from tests.serve.conftest import refused, serving
from tests.support.programs import find_program
from tests.support.vision import encoded, film, picture, processed_image, seen_by_oracle

PNG = encoded(picture(120, 150))
DATA = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{DATA}"


@pytest.fixture(scope="module")
def server(seeing, tmp_path_factory):
    settings = ["model.vision=true", "server.model_id=m", "distributed.nodes=[{id = 0}]"]
    settings += ["engine.precision=exact", "engine.max_concurrency=1", "engine.prefill_chunk=128"]
    with serving(seeing["qwen3_vl"], tmp_path_factory.mktemp("log") / "log", *settings) as started:
        ready = len(started.log.read_text())
        yield started
        assert "Compiled" not in started.log.read_text()[ready:]


def chat(server, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Hi"}]}]
    return server.client().chat.completions.create(model="m", messages=messages, max_tokens=5)


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_each_protocol_answers_and_counts_as_python_does(server, seeing):
    with jaxinfer.load(
        seeing["qwen3_vl"], model={"vision": True}, engine={"precision": "exact"}
    ) as llm:
        wanted = llm.generate("Hi", images=PNG, max_tokens=5)
    wanted = wanted.text, wanted.usage.prompt_tokens
    out = chat(server, image(URL))
    assert (out.choices[0].message.content, out.usage.prompt_tokens) == wanted

    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Hi"}]
    responses, given = server.client().responses, {"model": "m"}
    given["input"] = [{"role": "user", "content": parts}]
    out = responses.create(max_output_tokens=5, **given)
    assert (out.output_text, responses.input_tokens.count(**given).input_tokens) == wanted
    assert responses.input_items.list(out.id).data[0].content[0].image_url == URL

    source = {"type": "base64", "media_type": "image/png", "data": DATA}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]
    messages, given = server.anthropic().messages, {"model": "m"}
    given["messages"] = [{"role": "user", "content": blocks}]
    out = messages.create(max_tokens=5, **given)
    assert (out.content[0].text, messages.count_tokens(**given).input_tokens) == wanted


def test_an_image_in_a_tools_result(server, seeing):
    result = [{"type": "text", "text": "Here"}, {"type": "image"}]
    asked = {"role": "user", "content": "Look"}
    calls = [{"function": {"name": "look", "arguments": {}}}]
    called = {"role": "assistant", "content": "", "tool_calls": calls}
    turns = [asked, called, {"role": "tool", "content": result}]
    inputs = processed_image(seeing["qwen3_vl"], turns, picture(120, 150))
    reply = seen_by_oracle(seeing["qwen3_vl"], inputs, 5)[1]
    tokenizer = Tokenizer.from_file(str(seeing["qwen3_vl"] / "tokenizer.json"))
    wanted = tokenizer.decode(reply), inputs["input_ids"].size

    parts = [{"type": "input_text", "text": "Here"}, {"type": "input_image", "image_url": URL}]
    responses, given = server.client().responses, {"model": "m"}
    given["input"] = [
        asked,
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts},
    ]
    out = responses.create(max_output_tokens=5, **given)
    assert (out.output_text, responses.input_tokens.count(**given).input_tokens) == wanted
    assert responses.input_items.list(out.id, order="asc").data[2].output[1].image_url == URL

    source = {"type": "base64", "media_type": "image/png", "data": DATA}
    blocks = [result[0], {"type": "image", "source": source}]
    messages, given = server.anthropic().messages, {"model": "m"}
    given["messages"] = [
        asked,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks}],
        },
    ]
    out = messages.create(max_tokens=5, **given)
    assert (out.content[0].text, messages.count_tokens(**given).input_tokens) == wanted


@pytest.mark.parametrize(
    "route", ["tokenize", "v1/messages/count_tokens", "v1/responses/input_tokens"]
)
def test_counting_tokens_takes_the_salt_too(server, route):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "m", "messages": messages, "input": messages, "cache_salt": "x" * 5000}
    assert "cache_salt" in httpx.post(f"{server.url}/{route}", json=body).text


def test_any_size_and_a_video(server):
    files = [encoded(picture(*size)) for size in [(1, 1), (3, 500), (700, 90), (2000, 1500)]]
    parts = [image(f"data:;base64,{base64.b64encode(data).decode()}") for data in files]
    video = base64.b64encode(film([picture(64, 64, n) for n in range(4)])).decode()
    parts.append({"type": "video_url", "video_url": {"url": f"data:video/webm;base64,{video}"}})
    assert all(chat(server, part).usage.completion_tokens for part in parts)


def test_no_client_names_a_file_and_a_bad_picture_fails_alone(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    named = [image(str(path)), image(path.as_uri()), {"type": "image", "path": str(path)}]
    for part in [*named, image(URL[:300]), image(f"{server.url}/health"), image(5)]:
        with refused(openai.BadRequestError, "invalid_media"):
            chat(server, part)
    assert chat(server, {"type": "text", "text": "<|image_pad|>"}, image(URL)).choices
    assert httpx.get(f"{server.url}/health").status_code == 200


def test_the_page_attaches_an_image(server):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium")).new_page()
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        with page.expect_file_chooser() as sampler:
            page.get_by_role("button", name="Attach", exact=True).click()
        sampler.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": PNG})
        page.get_by_label("Message").fill("Hi")
        with page.expect_request("**/chat/completions") as request:
            page.get_by_label("Message").press("Enter")
        assert request.value.post_data_json["messages"][0]["content"][0] == image(URL)
        expect(page.locator("footer")).to_contain_text("tokens/s")
        expect(page.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 150)
