"""A --config file as people write it: each line is read as meant, or named. No key is shown."""

import pytest

from inference_patches.cli import main
from inference_patches.runtime.inventory import imagined
from inference_patches.serving import arguments
from inference_patches.serving.arguments import ArgumentError
from tests.support.checkpoints import with_draft_layer
from tests.support.doctor import examine

SECRET = "hunter2"


@pytest.fixture
def read(tmp_path):
    def read(saved, *words):
        (tmp_path / "serve.yaml").write_text(saved)
        return arguments.read(["m", f"--config={tmp_path / 'serve.yaml'}", *words]).options

    return read


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ("api-key: 0123456", {"api_key": ["0123456"]}),
        (
            "api_key: [1_000, 1e3, 12:30, on, 0x1F]",
            {"api_key": ["1_000", "1e3", "12:30", "on", "0x1F"]},
        ),
        ("api-key: -a.b", {"api_key": ["-a.b"]}),
        ("api-key: '@a#b' # ours", {"api_key": ["@a#b"]}),
        ("api-key: pa$$word", {"api_key": ["pa$$word"]}),
        ("served-model-name: 3.80", {"served_model_name": ["3.80"]}),
        ("revision: 0012", {"revision": "0012"}),
        ("max-model-len: 32_768", {"max_model_len": 32768}),
        ("tensor-parallel: 2", {"tensor_parallel_size": 2}),
        ("enable-prefix-caching: Off", {"enable_prefix_caching": False}),
        ("enable-prefix-caching: 'true'", {"enable_prefix_caching": True}),
        ("no-enable-prefix-caching: false", {"enable_prefix_caching": True}),
        ("speculation: off", {"speculation": "off"}),
        ("speculation: mtp:7", {"speculation": "mtp:7"}),
        ("hf-token: true", {"hf_token": True}),
        ("hf-overrides:\n  a: {b: 1, c: no}", {"hf_overrides": {"a": {"b": 1, "c": False}}}),
        ("<<: {port: 1}\r\n", {"port": 1}),
        ("# nothing yet", {}),
    ],
)
def test_a_value_is_read_as_its_option_means_it(read, saved, options):
    assert read(saved) == options


def test_a_key_can_come_from_a_variable(read, monkeypatch):
    arguments.close_parser()
    monkeypatch.setenv("SOME_KEY", SECRET)
    assert read("api-key: ${SOME_KEY}") == {"api_key": [SECRET]}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("enable-prefix-cachng: false", "line 1: .*nearest is `enable-prefix-caching`"),
        ("port: 1\nno-such-list: []", "line 2: there is no option `no-such-list`"),
        ("enable-prefix-caching: sometimes", "takes true or false"),
        ("api-key: ${NO_SUCH_KEY}", "NO_SUCH_KEY is not set"),
        ("api-key: $SOME_KEY", "nothing has expanded"),
        ("api-key: sk-${SOME_KEY:-hunter2}", "nothing has expanded"),
        ("api-key:", "has no key"),
        ("api-key: false", "has no key"),
        ("api-key: #hunter2", "has no key"),
        ("api-key: &hunter2", "has no key"),
        ("api-key: @hunter2", "line 1 is not YAML"),
        ("api-key: *hunter2", "line 1 is not YAML"),
        ("api-key: !hunter2", "Put its value in quotes"),
        ("api-key: {hunter2}", "Put its value in quotes"),
        ("api-key: [a, --hunter2]", "begins with a dash"),
        ("port: 1\n\tapi-key: hunter2", "line 2 is not YAML"),
        ("port: 1\n  api-key:hunter2", "runs on into the next line"),
        ("apikey: hunter2", "nearest is `api-key`"),
        ("api-key:hunter2", "a space after its colon"),
        ("api-key hunter2: 1", "no option's name"),
    ],
)
def test_a_line_that_cannot_be_read_is_named_without_its_value(read, saved, message):
    with pytest.raises(ArgumentError, match=message) as refusal:
        read(saved)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    "typed",
    [
        "doctor m --gpus=1x16 --apikey hunter2",
        "doctor m --gpus=1x16 --apikey=hunter2",
        "doctor m --gpus=1x16 --a=hunter2",
        "doctor m hunter2 --gpus=1x16",
        "doctor m --gpus=1x16 --api-key ${hunter2}",
        "kernels --api-key hunter2",
    ],
)
def test_no_mistake_on_a_command_line_shows_a_key(capsys, typed):
    try:
        status = main(typed.split())
    except SystemExit as exit:
        status = exit.code
    printed = capsys.readouterr()
    assert status == 2 and printed.err and SECRET not in printed.out + printed.err


@pytest.mark.parametrize(
    ("saved", "typed", "drafts"), [("off", None, 0), ("mtp:5", None, 5), ("mtp", "off", 0)]
)
def test_our_option_is_read_and_the_command_line_wins(checkpoint, tmp_path, saved, typed, drafts):
    folder, file = with_draft_layer(checkpoint, tmp_path / "model"), tmp_path / "serve.yaml"
    file.write_text(f"speculation: {saved}")
    _, options = examine(folder, imagined("1x16"), f"--config {file}", speculation=typed)
    assert (options["speculative_config"] or {}).get("num_speculative_tokens", 0) == drafts
