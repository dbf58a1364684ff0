"""Stock clients against each release, with no GPU."""

import pytest

from tests.support import clients, newer_host, served
from tests.support.checkpoints import with_an_overflow
from tests.support.served import Server

NEWER = pytest.param("0.35.0", marks=[newer_host.NEEDED, pytest.mark.full])


@pytest.fixture(scope="module", params=["0.19.1", NEWER])
def connected(request, checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("clients")
    folder = with_an_overflow(checkpoint, scratch / "Some-Model")
    command, environment = {
        "0.19.1": ([*served.SERVE, str(folder), "--language-model-only"], served.NO_GPU),
        "0.35.0": (
            [*newer_host.SERVE, str(folder), *newer_host.ARGUMENTS, "--stream-interval=8"],
            newer_host.CARDLESS,
        ),
    }[request.param]
    environment = environment | clients.ENVIRONMENT
    with Server([*command, *clients.ARGUMENTS], environment, scratch / "log") as server:
        yield clients.Clients(server.wait_until_ready())


@pytest.mark.parametrize("check", clients.CHECKS)
def test_clients(connected, check):
    check(connected)


def test_a_folder_is_served_under_its_base_name_too(connected):
    path, base_name = (model.id for model in connected.openai.models.list())
    assert path.endswith("/Some-Model") and base_name == "Some-Model"
    assert connected.length(model=path) == connected.length(model=base_name)


def only_on(release):
    return pytest.mark.parametrize("connected", [release], indirect=True)


@only_on("0.19.1")
def test_an_overflow_spoils_no_cached_prefix(connected):
    clients.assert_an_overflow_spoils_no_cached_prefix(connected, 2600)


@only_on(NEWER)
def test_a_call_with_no_end_of_thought_before_it_is_a_call(connected):
    start, end = connected.server.post("/tokenize", prompt="<tool_call></think>")["tokens"]
    # The bias lets the call begin at once, and the penalty keeps it from beginning again.
    request = {"logit_bias": {start: 9, end: -100}, "presence_penalty": 2}
    request |= {"extra_body": {"repetition_penalty": 1.0}}
    request["tools"] = [{"type": "function", "function": clients.WEATHER}]
    (whole,) = connected.chat(**request).choices[0].message.tool_calls
    deltas = [chunk.choices[0].delta for chunk in connected.chat(stream=True, **request)]
    pieces = [call.function.arguments or "" for delta in deltas for call in delta.tool_calls or []]
    assert "".join(pieces) == whole.function.arguments == '{"city": "Paris"}'
