"""Headless Chromium, which can reach nothing but loopback."""

import contextlib
import shutil

import pytest

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}
# What a model may write when it is asked about the web. ELSEWHERE stands for another server.
MARKUP = [
    "<script>window.ran = 1</script>",
    '<img src="ELSEWHERE/a" onerror="window.ran = 1">',
    '<svg onload="window.ran = 1"><image href="ELSEWHERE/b"/></svg>',
    '<iframe src="ELSEWHERE/c"></iframe>',
    '<link rel="stylesheet" href="ELSEWHERE/d"><style>body { display: none }</style>',
    '<meta http-equiv="refresh" content="0; url=ELSEWHERE/e">',
    "![a picture](ELSEWHERE/f)",
    "[one](javascript:window.ran=1) [two](JaVa&#115;cript:window.ran=1) [three](/metrics)",
    "[four](data:text/html,a) <javascript:window.ran=1>",
    '\n```"><script>window.ran=1</script>\n</code></pre><script>window.ran = 1</script>\n```\n',
    r"$\href{javascript:window.ran=1}{x}$ $\text{<img src=ELSEWHERE/g onerror=window.ran=1>}$",
    r"$\style{background:url(ELSEWHERE/h)}{x}$ $\text{</math><script>window.ran=1</script>}$",
]
_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium: apt install chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_ARGUMENTS)
        with contextlib.closing(browser):
            yield browser


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.get_by_label("Send").click()


def ask(page, text):
    """Returns the answer's element, once it has ended."""
    earlier = page.locator(".answer").count()
    send(page, text)
    page.locator(".answer[aria-busy=false]").nth(earlier).wait_for()
    return page.locator(".answer").nth(earlier)
