import pytest

from tests.support.scripted import ScriptedServer, reply

KEEP_ALIVE = "--sse-keep-alive-interval=1"


@pytest.fixture(scope="package")
def _server(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scripted")
    with ScriptedServer(checkpoint, scratch, [KEEP_ALIVE], context=16384) as server:
        yield server.wait_until_ready()


@pytest.fixture
def server(_server):
    """As it starts by default: with images, and with no key."""
    _server.say(reply("Hm.", "Yes."))
    return _server
