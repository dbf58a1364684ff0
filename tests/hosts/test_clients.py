"""Stock clients, with no GPU."""

import pytest

from tests.oracles import model as oracles
from tests.support import clients, served
from tests.support.checkpoints import with_an_overflow
from tests.support.served import Server


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return with_an_overflow(checkpoint, tmp_path_factory.mktemp("clients") / "Some-Model")


@pytest.fixture(scope="module")
def connected(folder):
    command = [*served.SERVE, str(folder), "--language-model-only", "--stream-interval=8"]
    environment = served.NO_GPU | clients.ENVIRONMENT
    with Server([*command, *clients.ARGUMENTS], environment, folder.with_name("log")) as server:
        yield clients.Clients(server.wait_until_ready())


@pytest.mark.parametrize("check", clients.CHECKS)
def test_clients(connected, check):
    check(connected)


def test_it_agrees_with_transformers_and_not_with_b_and_a_swapped(connected, folder):
    completion = served.complete(connected.server, 40)
    assert max(served.distances(oracles.load(folder), completion)) <= served.TOLERANCE
    swapped = oracles.load(folder, swap_b_and_a=True)
    assert min(served.distances(swapped, completion)) > 10 * served.TOLERANCE


def test_a_folder_is_served_under_its_base_name_too(connected):
    path, base_name = (model.id for model in connected.openai.models.list())
    assert path.endswith("/Some-Model") and base_name == "Some-Model"
    assert connected.length(model=path) == connected.length(model=base_name)


def test_an_overflow_spoils_no_cached_prefix(connected):
    clients.assert_an_overflow_spoils_no_cached_prefix(connected, 2600)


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
