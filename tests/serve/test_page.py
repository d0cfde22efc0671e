"""The chat page, in headless Chromium."""

import base64
import json
import re

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.conftest import KEY, serving
from tests.support.programs import find_program
from tests.support.scripted import HELLO, THOUGHT, save_scripted
from tests.support.vision import encoded, picture

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "**/v1/chat/completions"
PNG = encoded(picture(120, 150))
CODE = 'if a < b:\n    print("<i>")\n'
MARKDOWN = f"""\
# Title

Some **bold** text and [a link](https://example.com/a).

```python
{CODE}```

| Name | Count |
|---|--:|
| one | 1 |
"""
HOSTILE = """\
<script>window.ran = 1</script> <img src="{url}" onerror="window.ran = 1">

<iframe src="{url}"></iframe><style>@import "{url}"</style><meta http-equiv=refresh content=0>

![picture]({url}) [a](javascript:window.ran=1) [b](JaVa&#x53;cript:1) [c](data:text/html,1)
[d](/metrics) <javascript:1> [e]({url} "\\" onmouseover=\\"window.ran=1")

```"><img src={url}>
code
```
"""


@pytest.fixture(scope="module")
def keyed(scripted, tmp_path_factory):
    """Its second model has not loaded, and recites Markdown."""
    folder = tmp_path_factory.mktemp("page")
    lines = [f"{line}\n".encode() for line in MARKDOWN.replace("\n\n", "\0").split("\n")[:-1]]
    script = [line.replace(b"\0", b"\n\n") for line in lines]
    writer = save_scripted(folder / "writer", {"plain": [*script, b"</s>"]})
    settings = [f"server.model_id={NAME}", f'models={{writer = {{path = "{writer}"}}}}']
    settings += ["engine.max_concurrency=1", "engine.max_context=32768"]
    with serving(scripted, folder / "log", *settings, JAXINFER_API_KEY=KEY) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


class Chat:
    def __init__(self, page):
        self.page, self.box = page, page.get_by_label("Message")
        self.questions, self.reply = page.locator(".user"), page.locator(".reply").last
        self.answer, self.error = self.reply.locator(".answer"), self.reply.get_by_role("alert")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def type(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def sent_by(self, act):
        """Waits for the whole reply."""
        with self.page.expect_request(CHAT) as request:
            act()
        expect(self.reply.locator("footer")).to_contain_text("tokens/s")
        return request.value.post_data_json

    def say(self, text):
        return self.sent_by(lambda: self.type(text))

    def hold(self):
        """The next request gets no answer."""
        self.page.route(CHAT, lambda _: None, times=1)

    def fake(self, text):
        chunks = [{"choices": [{"delta": {"content": text}}]}]
        chunks += [{"choices": [], "timings": {"predicted_n": 1, "predicted_per_second": 1}}]
        body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        self.page.route(CHAT, lambda route: route.fulfill(body=body), times=1)

    def reload(self):
        self.page.evaluate("storage.chat()")  # which comes after any write
        self.page.reload()

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")


@pytest.fixture
def stranger(browser, keyed):
    """On a phone."""
    allowed, errors = ["clipboard-read", "clipboard-write"], []
    with browser.new_context(
        viewport={"width": 360, "height": 640}, permissions=allowed
    ) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda r: r.url.startswith(keyed.url) or errors.append(r.url))
        page.goto(keyed.url)
        yield Chat(page)
    assert not errors


@pytest.fixture
def chat(stranger):
    stranger.page.get_by_label("API key").fill(KEY)
    stranger.page.get_by_label("API key").press("Enter")
    expect(stranger.page.get_by_label("Model")).to_have_value(NAME)
    return stranger


def test_a_wrong_key_is_named_at_its_field(stranger):
    key = stranger.page.get_by_label("API key")
    expect(key).to_have_accessible_description("This server needs its API key.")
    assert stranger.page.get_by_role("log").bounding_box()["height"] > 400
    for wrong in ("wrong", "schlüssel 🔑"):
        key.fill(wrong)
        stranger.type("hi")
        expect(stranger.error).to_contain_text("Enter the key above")
        expect(key).to_have_accessible_description("This key is wrong.")
    key.fill(KEY)
    assert stranger.sent_by(stranger.button("Retry").click)["messages"][0]["content"] == "hi"
    expect(key).to_be_hidden()
    expect(stranger.questions).to_have_count(1)
    expect(stranger.box).to_have_value("")


def test_a_conversation_with_reasoning_and_settings(chat):
    page = chat.page
    assert page.get_by_role("log").bounding_box()["height"] > 500
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "temperature" not in chat.say("<b>hi</b>")
    expect(chat.answer).to_have_text(HELLO)
    expect(page.locator("main b")).to_have_count(0)
    expect(page.get_by_text(THOUGHT)).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text(THOUGHT)).to_be_visible()

    chat.button("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    sent = chat.say("more")
    assert (sent["model"], sent["temperature"]) == (NAME, 0)
    assert [its["content"] for its in sent["messages"]] == ["Be brief.", "<b>hi</b>", HELLO, "more"]
    assert chat.sent_by(chat.button("Regenerate").click) == sent
    expect(chat.questions).to_have_count(2)


def test_a_reload_keeps_the_conversation_and_the_draft_until_they_are_cleared(chat):
    chat.say("hi")
    expect(chat.answer).to_have_text(HELLO)
    chat.hold()
    chat.type("unanswered")
    chat.box.fill("a draft")
    chat.reload()
    expect(chat.questions).to_have_text(["hi", "unanswered"])
    expect(chat.page.locator(".answer").first).to_have_text(HELLO)
    expect(chat.reply).to_contain_text("Stopped")
    expect(chat.box).to_have_value("a draft")
    assert len(chat.say("and")["messages"]) == 5

    other = Chat(chat.page.context.new_page())
    other.page.goto(chat.page.url)
    expect(other.questions).to_have_count(3)
    chat.box.fill("a draft")
    chat.button("New chat").click()
    chat.reload()
    for tab in (chat, other):
        expect(tab.questions).to_have_count(0)
        expect(tab.box).to_have_value("")


def test_a_double_click_sends_and_an_early_stop_keeps_the_question(chat):
    chat.hold()
    chat.box.fill("first")
    chat.button("Send").dblclick()
    chat.page.keyboard.type(" a")
    expect(chat.box).to_have_value(" a")
    expect(chat.reply).to_contain_text("Waiting for the model… 1 s")
    chat.button("Stop").click()
    expect(chat.reply).to_contain_text("Stopped")
    assert [its["content"] for its in chat.say("second")["messages"]] == ["first", "", "second"]


@pytest.mark.exhaustive
def test_a_long_reply_is_followed_until_the_reader_scrolls_up(chat, keyed):
    log = chat.page.get_by_role("log")
    grown = "(n) => document.querySelector('main').scrollHeight > n"
    chat.type("forever")
    chat.page.wait_for_function(grown, arg=1500)
    expect(chat.reply.locator("footer")).to_be_in_viewport()
    log.hover()
    chat.page.mouse.wheel(0, -(10**6))
    expect(chat.questions).to_be_in_viewport()
    chat.page.wait_for_function(grown, arg=log.evaluate("(log) => log.scrollHeight"))
    expect(chat.questions).to_be_in_viewport()
    chat.button("Stop").click()
    keyed.wait_until(f'sequences_running{{model="{NAME}"}}', 0)


def test_an_overflow_shows_by_its_message_with_a_way_on(chat):
    chat.say("hi")
    chat.type(text := ("some words " * 400 + "\n") * 9 + "end")
    expect(chat.error).to_contain_text(re.compile("maximum context length.*new chat", re.DOTALL))
    for way_on in (chat.error, chat.button("Retry"), chat.button("Move to a new chat")):
        expect(way_on).to_be_in_viewport(ratio=1)
    chat.button("Move to a new chat").click()
    expect(chat.questions).to_have_count(0)
    assert chat.box.input_value() == text


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
        (lambda route: route.fulfill(body=": keep-alive\n\n"), "connection was lost"),
    ],
    ids=["down", "proxy", "cut"],
)
@pytest.mark.exhaustive(when=lambda message: message != "cannot be reached")
def test_a_picture_stays_attached_when_the_server_is_away(chat, answer, message):
    page = chat.page
    page.locator("#files").set_input_files(
        {"name": "a.png", "mimeType": "image/png", "buffer": PNG}
    )
    expect(chat.button("Remove a.png")).to_be_visible()
    page.route(CHAT, answer, times=1)
    chat.type("one\ntwo\nthree\nfour")
    expect(chat.error).to_contain_text(message)
    expect(chat.button("Retry")).to_be_in_viewport(ratio=1)
    chat.reload()
    expect(page.get_by_label("Attached").get_by_alt_text("a.png")).to_be_visible()
    chat.fake("A picture.")
    [sent] = chat.sent_by(chat.button("Retry").click)["messages"]
    assert sent["content"][0]["image_url"]["url"].endswith(base64.b64encode(PNG).decode())
    expect(page.get_by_alt_text("a.png")).to_have_count(1)


def test_another_models_markdown_is_rendered_and_can_be_copied(chat):
    chat.page.get_by_label("Model").select_option("writer")
    assert chat.say("hi")["model"] == "writer"
    expect(chat.answer.get_by_role("heading")).to_have_text("Title")
    expect(chat.answer.locator("strong")).to_have_text("bold")
    expect(chat.answer.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(chat.answer.get_by_role("cell").last).to_have_attribute("align", "right")
    chat.button("Copy code").click()
    assert chat.clipboard() == CODE
    chat.page.evaluate("window.kept = navigator.clipboard; delete Navigator.prototype.clipboard")
    chat.button("Copy").click()  # as without TLS
    assert chat.page.evaluate("kept.readText()").strip() == MARKDOWN.strip()
    chat.reload()
    expect(chat.page.get_by_label("Model")).to_have_value("writer")


def test_a_reply_can_neither_run_nor_fetch(chat, keyed):
    fetched, url = [], f"{keyed.url}/fetched"
    chat.page.on("request", lambda request: fetched.append(request.url))
    chat.fake(HOSTILE.format(url=url))
    chat.say("hi")
    expect(chat.answer).to_contain_text("<script>window.ran = 1</script>")
    parts = chat.answer.locator("*").evaluate_all(
        "(all) => all.map((e) => [e.localName, e.getAttributeNames(), e.href ?? null])"
    )
    assert {tag for tag, *_ in parts} == {"p", "br", "a", "div", "button", "pre", "code"}
    assert {name for _, names, _ in parts for name in names} <= {
        *["href", "title", "target", "rel", "class"]
    }
    assert {link for *_, link in parts} == {None, url}
    assert (chat.page.evaluate("window.ran"), url in fetched) == (None, False)
    assert "default-src 'none'" in httpx.get(keyed.url).headers["content-security-policy"]


@pytest.mark.exhaustive
def test_a_reply_too_long_to_render_is_shown_as_it_is(chat):
    chat.fake(text := "**a** " * 12_000)
    chat.say("hi")
    expect(chat.answer).to_have_text(text)
