"""The server's defaults are safe. Every address here is a listener of the test's, on loopback."""

import http.client
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.apis import PATHS, QUESTION, with_an_image
from tests.support.examples import IMAGE
from tests.support.scripted import ScriptedServer, png, reply, wait_for, web_server

PROXY = "llm.example"


def shown(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.fixture
def pictures():
    """Yields its port, and the paths that were asked for."""
    asked = []

    def answer(path, body):
        asked.append(path)
        if path == "/moved":
            return 302, {"location": f"http://127.0.0.1:{port}/picture"}, b""
        return 200, {"content-type": "image/png"}, png()

    with web_server(answer) as port:
        yield port, asked


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 403) for name in (PROXY, f"localhost.{PROXY}", f"127.0.0.1.{PROXY}:8000")),
        *((name, 200) for name in ("localhost:9000", "LOCALHOST.", "[::1]:8000", "127.0.0.1")),
    ],
)
def test_with_no_key_another_sites_name_is_refused(server, host, status):
    answer = server.web.get("/v1/models", headers={"host": host})
    assert answer.status_code == status
    assert status == 200 or "INFERENCE_PATCHES_ALLOWED_HOSTS" in answer.text


def test_no_web_page_may_call_it(server):
    headers = {"origin": f"https://{PROXY}", "access-control-request-method": "POST"}
    assert server.web.options(PATHS["chat"], headers=headers).status_code == 400
    for path in [*PATHS.values(), "/v1/completions", "/invocations"]:  # these need no preflight
        for kind in ({"content-type": "text/plain"}, {}):
            body = '{"prompt": "a", "input": "a", "messages": [{"role": "user", "content": "a"}]}'
            assert server.web.post(path, content=body, headers=kind).is_client_error


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "127.1"])
def test_nothing_is_fetched_from_this_machine(server, pictures, host):
    port, asked = pictures
    url = f"http://{host}:{port}/picture"
    answer = server.submit("chat", messages=shown(url))
    if host == "127.1":  # which is no valid host at all
        assert "could not be fetched" in server.turns[-1].prompt
    else:
        assert answer.status_code == 400 and "--allowed-media-domains" in answer.text
    assert "left out" in server.prompt("chat", messages=[*shown(url), QUESTION])
    for api in PATHS:
        assert "left out" in server.prompt(api, **with_an_image(api, url))
    assert not asked


def test_no_file_of_this_machine_is_read(server, tmp_path):
    (file := tmp_path / "a.png").write_bytes(png())
    assert "left out" in server.prompt("chat", messages=shown(file.as_uri()))


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    headers = {"content-type": "application/json", "content-length": str(200 << 20)}
    connection.request("POST", PATHS["messages"], headers=headers)
    answer = connection.getresponse()
    assert answer.status == 413 and b"the limit is 64 MiB" in answer.read()
    connection.close()


def test_a_body_in_chunks_is_counted(server):
    chunks = (b" " * (1 << 20) for _ in range(65))
    headers = {"content-type": "application/json"}
    assert server.web.post(PATHS["chat"], content=chunks, headers=headers).status_code == 413


class TestBehindAProxyWithImagesOff:
    @pytest.fixture(scope="class")
    @staticmethod
    def blind(checkpoint, tmp_path_factory):
        scratch, arguments = tmp_path_factory.mktemp("blind"), ["--language-model-only"]
        environment = {"INFERENCE_PATCHES_ALLOWED_HOSTS": f'"https://{PROXY}/, other:443"'}
        with ScriptedServer(checkpoint, scratch, arguments, environment) as server:
            yield server.wait_until_ready()

    @pytest.mark.parametrize("api", PATHS)
    def test_the_model_is_told_that_it_cannot_see(self, blind, api):
        assert "you cannot see" in blind.prompt(api, **with_an_image(api, IMAGE))

    def test_the_proxys_name_is_allowed(self, blind):
        for host, status in {PROXY: 200, "other": 200, f"www.{PROXY}": 403}.items():
            assert blind.web.get("/v1/models", headers={"host": host}).status_code == status

    def test_at_sigterm_open_requests_end_and_no_more_are_taken(self, blind):
        blind.say(reply("Hm.", "x" * 70), step_tokens=1, step_seconds=0.1)
        blind.turns.clear()
        with ThreadPoolExecutor(6) as pool:
            ways = [(api, stream) for api in PATHS for stream in (False, True)]
            answers = pool.map(lambda way: blind.ask(way[0], stream=way[1]), ways)
            wait_for(lambda: len(blind.turns) == len(ways))
            blind.process.terminate()
            wait_for(lambda: "Open requests have 45 s" in blind.log())
            with pytest.raises(httpx.TransportError):
                blind.submit("chat")
            assert [answer.answer for answer in answers] == ["x" * 70] * len(ways)
        assert blind.process.wait(60) == 0 and "Traceback" not in blind.log()


@pytest.mark.full
def test_an_allowed_host_is_fetched_from_and_its_redirect_is_not(checkpoint, tmp_path, pictures):
    port, asked = pictures
    with ScriptedServer(checkpoint, tmp_path, ["--allowed-media-domains=localhost"]) as server:
        server.wait_until_ready().prompt("chat", messages=shown(f"http://localhost:{port}/picture"))
        assert server.turns[-1].images == 1
        answer = server.submit("chat", messages=shown(f"http://localhost:{port}/moved"))
        assert answer.status_code == 400 and asked == ["/picture", "/moved"]


@pytest.mark.full
def test_a_request_that_outlasts_the_stop_ends_in_an_error(checkpoint, tmp_path):
    with ScriptedServer(checkpoint, tmp_path, ["--language-model-only"]) as server:
        server.wait_until_ready().say("x" * 999, step_seconds=1)
        with ThreadPoolExecutor() as pool:
            answers = pool.map(lambda api: server.submit(api, stream=True), PATHS)
            wait_for(lambda: len(server.turns) == len(PATHS))
            server.process.terminate()
            wait_for(lambda: "A second signal" in server.log())
            server.process.send_signal(signal.SIGINT)
            assert all("The server is stopping" in answer.text for answer in answers)
        assert server.process.wait(60) == 0
