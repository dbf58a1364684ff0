"""The chat page in headless Chromium, against the real API server."""

import base64
import contextlib
import io
import re

import pytest
from PIL import Image

from inference_patches import cli
from tests.support import browser
from tests.support.browser import ask, send
from tests.support.scripted import ScriptedServer, png, reply, web_server

pytestmark = pytest.mark.full
expect = pytest.importorskip("playwright.sync_api").expect
ENDLESS = {"text": reply("", "word " * 2000), "step_seconds": 0.05}


@pytest.fixture(scope="module")
def _server(checkpoint, tmp_path_factory):
    with ScriptedServer(checkpoint, tmp_path_factory.mktemp("page"), context=100_000) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@contextlib.contextmanager
def opened(chromium, url, size=browser.DESKTOP):
    """In a new profile. No script may fail, and the security policy may find nothing to block."""
    with chromium.new_context(**size) as profile:
        page, faults = profile.new_page(), []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.goto(url)
        yield page
        assert not faults


@pytest.fixture
def page(chromium, server):
    with opened(chromium, server.url) as page:
        page.wait_for_selector("[data-server=up]")
        yield page


def texts(page):
    return page.locator(".bubble, .answer > .prose")


def test_a_conversation(page, server):
    server.say(reply("A *thought*.", "**Bold**\n\n```python\nx = 1\n```"), step_seconds=0.1)
    page.get_by_label("System prompt").first.click()
    page.locator("#system-text").fill("Be brief.")
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Thinking").select_option("low")
    answer = ask(page, "First question")
    expect(answer.locator("strong")).to_have_text("Bold")
    assert "Effort: low\nBe brief." in server.turns[-1].prompt

    expect(answer.get_by_text("A thought.")).to_be_hidden()
    answer.locator("summary").click()
    expect(answer.locator("details em")).to_have_text("thought")
    page.context.grant_permissions(["clipboard-read"])
    answer.get_by_label("Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "x = 1\n"

    figures = ask(page, "Second question").locator(".figures")
    turn = server.turns[-1]
    assert re.search("First question.*Bold.*Second question", turn.prompt, re.DOTALL)
    shown = rf"\d tokens/s.*first token \d+\.\d\d s{turn.cached} of {turn.tokens} cached"
    expect(figures).to_have_text(re.compile(shown))
    assert turn.cached


def test_a_stop_keeps_the_text_and_ends_the_request(page, server):
    server.say(**ENDLESS)
    send(page, "Go on")
    expect(page.locator(".answer")).to_contain_text("word word")
    page.get_by_label("Stop").click()
    expect(page.locator(".answer")).to_contain_text(re.compile("word.*Stopped", re.DOTALL))
    page.wait_for_timeout(2000)
    written = server.metric("generation_tokens_total")
    page.wait_for_timeout(1000)
    assert server.metric("generation_tokens_total") == written


def test_an_edit_and_a_retry_keep_the_earlier_version(page, server):
    server.script = lambda turn: reply("", "Paris" if "France" in turn.prompt else "Rome")
    ask(page, "France?")
    page.get_by_label("Edit", exact=True).click()
    page.get_by_label("Edited message").fill("Italy?")
    page.keyboard.press("Enter")
    expect(texts(page)).to_have_text(["Italy?", "Rome"])
    server.say(reply("", "Roma"))
    page.get_by_label("Retry").click()
    expect(texts(page)).to_have_text(["Italy?", "Roma"])
    assert "Rome" not in server.turns[-1].prompt
    page.locator(".answer").get_by_label("Previous version").click()
    expect(texts(page)).to_have_text(["Italy?", "Rome"])
    page.locator(".question").get_by_label("Previous version").click()
    expect(texts(page)).to_have_text(["France?", "Paris"])


def test_a_reload_keeps_the_chats_and_a_half_written_answer(page, server):
    ask(page, "Old chat")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    server.say(**ENDLESS)
    send(page, "Later chat")
    expect(page.locator(".answer")).to_contain_text("word " * 50)
    page.reload()
    expect(page.locator(".answer")).to_contain_text(re.compile("word.*was closed", re.DOTALL))
    page.get_by_role("link", name="Old chat").click()
    expect(texts(page)).to_have_text(["Old chat", "Yes."])
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label('Delete "Old chat"').click()
    expect(page.locator("#welcome")).to_be_visible()
    page.reload()
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Later chat"])


# As the first release with a page stored it. Never change this: add another.
STORED = """version => new Promise((resolve) => {
  const request = indexedDB.open("inference-patches", version);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" })
      .put({ id: "c", title: "Kept", updated: 2, leaf: "b", system: "", effort: "" });
    const messages = request.result.createObjectStore("messages", { keyPath: "id" });
    messages.createIndex("conversation", "conversation");
    messages.put({ id: "a", conversation: "c", parent: null, created: 1, role: "user",
                   content: "Kept", images: [] });
    messages.put({ id: "b", conversation: "c", parent: "a", created: 2, role: "assistant",
                   content: "*Still* here", reasoning: "", finish: "stop", figures: {} });
  };
  request.onsuccess = () => resolve(request.result.close());
})"""


def test_stored_chats_open_and_those_of_a_later_release_are_left_alone(chromium, server):
    with opened(chromium, f"{server.url}/version") as page:
        page.evaluate(STORED, 1)
        page.goto(f"{server.url}/#c")
        expect(texts(page)).to_have_text(["Kept", "Still here"])
    with opened(chromium, f"{server.url}/version") as page:
        page.evaluate(STORED, 1000)
        page.goto(server.url)
        expect(page.locator("#notice")).to_contain_text("A later release stored them")
        expect(ask(page, "Hello")).to_contain_text("Yes.")


def test_an_image(page, server):
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.locator("#notice")).to_contain_text("a.png is not an image")
    picture = {"name": "b.png", "mimeType": "image/png", "buffer": png((4096, 64), "blue")}
    page.set_input_files("#files", picture)
    ask(page, "What is it?")
    assert server.turns[-1].images == 1
    page.reload()
    source = page.locator(".question img").get_attribute("src")
    sent = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("RGB")
    assert (sent.size, sent.getpixel((9, 9))) == ((2048, 32), (0, 0, 255))


def test_html_and_script_stay_text(page, server):
    fetched = []
    with web_server(lambda path, _: (fetched.append(path) or 404, {}, b"")) as port:
        text = "\n\n".join(browser.MARKUP).replace("ELSEWHERE", f"http://127.0.0.1:{port}")
        server.say(reply(text, text + "\n\n*End*"), step_tokens=20, step_seconds=0.02)
        answer = ask(page, text)
        answer.locator("summary").click()
        expect(answer.locator("em")).to_have_text("End")
        expect(answer.locator("details")).to_contain_text("Image: a picture")
        page.wait_for_timeout(500)
    for place in (page.locator(".bubble"), answer.locator("> .prose"), page.locator("nav")):
        expect(place).to_contain_text(browser.MARKUP[0])
    assert not fetched and page.evaluate("window.ran") is None
    assert not page.locator("#thread").locator("img, iframe, script, style, link, meta").count()
    links = page.locator("#thread [href]:not(use)").evaluate_all("all => all.map(a => a.href)")
    assert links and all(link.startswith(f"http://127.0.0.1:{port}/") for link in links)


def test_a_full_context_says_what_to_do(page, server):
    answer = ask(page, "¿ " * server.context)
    expect(answer).to_contain_text("no longer fits in the model's context. Start a new chat")


# 80,000 characters each, as 20,000 tokens of a real tokenizer are.
SHAPES = {
    "prose": "".join(f"Part **{at}** of it.\n\n- a\n- b\n\n" for at in range(2600)),
    "one block of code": "```py\n" + "".join(f"x = {at:05}\n" for at in range(8000)) + "```",
}
# Notes how much text is shown, four times a second.
WATCH = """() => {
  window.lengths = [];
  const note = () => lengths.push(document.querySelector(".answer > .prose")?.textContent.length);
  setInterval(note, 250);
}"""


@pytest.mark.parametrize("shape", SHAPES)
def test_a_reply_of_20000_tokens_keeps_growing(chromium, server, shape):
    server.say(reply("", SHAPES[shape] + "\n\n*End*"), step_tokens=40, step_seconds=0.01)
    with opened(chromium, server.url) as page:
        sent = []
        page.on("request", lambda each: each.url.endswith("render") and sent.append(each.post_data))
        page.evaluate(WATCH)
        answer = ask(page, "Write much")
        expect(answer.locator("em")).to_be_in_viewport()
        tokens = re.search(r"s([\d,]+) tokens", answer.locator(".figures").text_content())[1]
        lengths = page.evaluate("lengths.filter(Boolean)")
    assert int(tokens.replace(",", "")) >= 20_000
    # By counts, not by the clock: it showed text in each tenth of the answer.
    assert {10 * length // (max(lengths) + 1) for length in lengths} >= set(range(1, 10))
    assert shape != "prose" or sum(map(len, sent)) < 20 * len(SHAPES[shape])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_is_wider_than_a_phone(chromium, server, scheme):
    wide = "x" * 300
    server.say(reply(wide, f"{wide}\n\n```\n{wide}\n```\n\n|a|b|\n|-|-|\n|{wide}|c|"))
    with opened(chromium, server.url, browser.PHONE | {"color_scheme": scheme}) as page:
        expect(ask(page, wide).locator("table")).to_be_visible()
        widths = "[document.body, scroller].map((box) => box.scrollWidth)"
        assert max(page.evaluate(widths)) <= browser.PHONE["viewport"]["width"]
        red = Image.open(io.BytesIO(page.screenshot())).getpixel((2, 300))[0]
        assert (red > 128) == (scheme == "light")
        page.get_by_role("button", name="Conversations").tap()
        page.get_by_role("button", name="New chat").tap()
        expect(page.locator("#welcome")).to_be_visible()
        expect(page.locator("#sidebar")).to_be_hidden()


def test_the_keyboard_is_enough(page, server):
    server.say(**ENDLESS)
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_contain_text("word")
    assert "a\nb" in server.turns[-1].prompt
    page.keyboard.press("Escape")
    expect(page.locator(".answer")).to_contain_text("Stopped")
    server.say(reply("", "Again"))
    for key in ("Shift+Tab", "Enter"):  # Retry
        page.keyboard.press(key)
    expect(page.locator(".answer[aria-busy=false]")).to_contain_text("Again")
    for key in ("ArrowUp", "Control+End", "c", "Enter"):
        page.keyboard.press(key)
    expect(texts(page)).to_have_text(["a\nbc", "Again"])


def test_a_key_no_images_and_a_server_that_goes_away(chromium, checkpoint, tmp_path, capsys):
    keyed = {"VLLM_API_KEY": "s3cret"}
    effort = "--default-chat-template-kwargs", '{"reasoning_effort": "low"}'
    with (
        ScriptedServer(checkpoint, tmp_path, ["--language-model-only", *effort], keyed) as server,
        opened(chromium, server.wait_until_ready().url) as page,
    ):
        assert cli.main(["status", server.url]) == 2 and "needs a key" in capsys.readouterr().err
        assert cli.main(["status", server.url, "--api-key", "s3cret"]) == 0
        unkeyed = page.request.post(f"{server.url}/page/render", data={"text": "", "whole": True})
        assert unkeyed.status == 401
        key = page.get_by_label("Key", exact=True)
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_text("That is not this server's key.")).to_be_visible()
        key.fill(" s3cret ")
        key.press("Enter")
        page.wait_for_selector("[data-server=up]")
        page.reload()
        expect(ask(page, "Hello")).to_contain_text("Yes.")
        assert "Effort: low" in server.turns[-1].prompt

        expect(page.get_by_label("Add images")).to_be_hidden()
        page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": png()})
        expect(page.locator("#notice")).to_contain_text("takes no images")

        server.say(**ENDLESS)
        send(page, "Go on")
        answer = page.locator(".answer").last
        expect(answer).to_contain_text("word word")
        server.process.kill()
        expect(answer).to_contain_text(re.compile("word.*went away.*start it", re.DOTALL))
        expect(page.locator("#facts")).to_contain_text("Trying again")
        answer.get_by_role("button", name="Retry").click()
        expect(answer).to_contain_text("The server does not answer.")
