"""The chat page, in headless Chromium."""

from playwright.sync_api import expect, sync_playwright

from tests.serve.conftest import KEY
from tests.support.programs import find_program
from tests.support.scripted import HELLO, THOUGHT


def test_a_conversation(guarded):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"))
        page, errors = browser.new_page(), []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=60_000)

        def say(text):
            page.get_by_label("Message").fill(text)
            page.get_by_label("Message").press("Enter")
            return page.locator("article").last

        page.goto(guarded.url)
        expect(say("<img src=x>").locator("footer")).to_have_text("the API key is missing or wrong")
        page.get_by_label("API key").fill(KEY)
        reply = say("hi")
        expect(reply.locator("footer")).to_contain_text("tokens/s")
        expect(reply.locator(".answer")).to_have_text(HELLO)
        expect(page.locator("main b, main img")).to_have_count(0)
        expect(reply.get_by_text(THOUGHT)).to_be_hidden()
        reply.get_by_text("Reasoning").click()
        expect(reply.get_by_text(THOUGHT)).to_be_visible()
        expect(page.get_by_role("heading")).to_have_text("m")

        expect(say("forever")).to_contain_text("la di la di")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("footer").last).to_have_text("Stopped")
        guarded.wait_until("sequences_running", 0)
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("article")).to_have_count(0)
        assert not errors
