"""A checkpoint by its hub name."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants, file_download, hf_api

from inference_patches.checkpoints import download, files
from inference_patches.checkpoints.selection import Selection
from inference_patches.cli import main
from inference_patches.errors import CheckpointError
from inference_patches.runtime.inventory import imagined
from tests.support import hub as mock
from tests.support.checkpoints import with_draft_layer
from tests.support.doctor import examine, messages
from tests.support.hub import NAME

pytestmark = pytest.mark.usefixtures("no_gpu")
WEIGHTS, DRAFT, INDEX = "model.safetensors", "model_mtp.safetensors", "model.safetensors.index.json"
PIECE = constants.DOWNLOAD_CHUNK_SIZE  # in which the hub's client writes
FETCH = f"""
from inference_patches.checkpoints import download, files, selection
download.complete({NAME!r}, files.folder_of({NAME!r}, None, selection.Selection()))
"""


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("published")
    return mock.in_unsloths_files(
        with_draft_layer(checkpoint, scratch / "draft"), scratch / "model"
    )


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """The hub's client reads its settings as it is imported, so this process is told apart."""
    with mock.serving(published, tmp_path / "home") as hub:
        endpoint = hub.environment["HF_ENDPOINT"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        assert HfApi().endpoint == endpoint
        yield hub


@pytest.fixture
def serve(monkeypatch, capsys):
    """The exit status, or else the arguments that vLLM gets; and what was printed."""

    def become(program, words):
        raise SystemExit(words)

    def run(*words):
        monkeypatch.setattr(os, "execv", become)
        monkeypatch.setattr(os, "environ", os.environ.copy())
        try:
            return main(["serve", *words]), capsys.readouterr()
        except SystemExit as started:
            return started.code, capsys.readouterr()

    return run


def fetch():
    download.complete(NAME, folder := files.folder_of(NAME, None, Selection()))
    return folder


def weight_bytes_sent(hub):
    return hub.sent[WEIGHTS] + hub.sent[DRAFT]


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.usefixtures("steady_memory")
def test_the_doctor_plans_a_name_as_its_folder_and_fetches_no_weights(hub, published, has_index):
    if not has_index:
        del hub.files[INDEX]
    (by_name, options), (by_folder, _) = (examine(m, imagined("4x16")) for m in (NAME, published))
    assert options["speculative_config"]["method"] == "mtp" and by_name.model == by_folder.model
    assert weight_bytes_sent(hub) < len(hub.files[WEIGHTS]) / 10
    fetch()
    assert examine(NAME, imagined("4x16"))[0].model == by_folder.model


def test_a_file_that_the_index_leaves_out_is_not_downloaded_and_one_that_is_lost_is_named(hub):
    hub.files["older.safetensors"] = hub.files[WEIGHTS]
    draft = hub.files.pop(DRAFT)
    assert f"{DRAFT} is missing" in messages(
        examine(NAME, imagined("1x16"), speculation="mtp")[0], "fault"
    )
    hub.files[DRAFT] = draft
    assert {file.name for file in fetch().glob("*.safetensors")} == {WEIGHTS, DRAFT}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_serve_downloads_once_with_progress_and_then_needs_no_hub(
    hub, serve, tmp_path, monkeypatch, elsewhere
):
    cache = tmp_path / ("other" if elsewhere else "home/hub")
    words = [NAME, *[f"--download-dir={cache}"] * elsewhere]
    first, printed = serve(*words)
    assert first[2] == NAME and f"Downloading {NAME}: 100%" in printed.err
    for name in (WEIGHTS, DRAFT):
        (file,) = tmp_path.glob(f"**/snapshots/*/{name}")
        assert file.is_relative_to(cache) and file.read_bytes() == hub.files[name]
    hub.sent.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    second, printed = serve(*words)
    assert second == first and "Downloading" not in printed.err and not hub.sent


def test_a_checkpoint_that_cannot_run_costs_no_download(hub, serve):
    status, printed = serve(NAME, "-tp=3")
    assert status == 2 and "does not split 3 ways" in printed.err
    assert weight_bytes_sent(hub) < len(hub.files[WEIGHTS]) / 10


def incomplete_bytes(folder):
    try:
        return sum(file.stat().st_size for file in folder.glob("**/*.incomplete"))
    except FileNotFoundError:  # a small file has just been completed
        return 0


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_download_that_is_killed_resumes_inside_its_file(hub, tmp_path, is_damaged):
    content = hub.files[WEIGHTS] = random.Random(0).randbytes(3 * PIECE)
    hub.stalls_after = 2 * PIECE + 1000
    with subprocess.Popen([sys.executable, "-c", FETCH], env=os.environ | hub.environment) as first:
        while incomplete_bytes(tmp_path) < 2 * PIECE:
            assert first.poll() is None
            time.sleep(0.05)
        first.kill()
    if is_damaged:
        with next(tmp_path.glob("**/*.incomplete")).open("r+b") as partial:
            partial.write(bytes(100))
    hub.stalls_after = None
    hub.sent.clear()
    assert (fetch() / WEIGHTS).read_bytes() == content
    assert hub.sent[WEIGHTS] == PIECE + is_damaged * len(content)
    assert not list(tmp_path.glob("**/*.incomplete"))


def test_a_disk_with_too_little_room_is_one_message_before_any_download(hub, serve, monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=10**8))
    status, printed = serve(NAME)
    (message,) = printed.err.splitlines()
    assert status == 2 and "0.1 GB are free" in message and "--download-dir" in message
    assert weight_bytes_sent(hub) < len(hub.files[WEIGHTS]) / 10


def test_a_disk_that_fills_meanwhile_is_one_message_and_keeps_what_has_come(hub, monkeypatch):
    files.read(NAME)

    def filling(url, file, **options):
        file.write(hub.files[WEIGHTS][:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full, pytest.raises(CheckpointError, match=r"space left.*Free"):
        full.setattr(file_download, "http_get", filling)
        fetch()
    hub.sent.clear()
    assert (fetch() / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert hub.sent[WEIGHTS] == len(hub.files[WEIGHTS]) - 1000


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_hub(hub):
    with pytest.raises(CheckpointError, match=r"cannot be saved in .*HF_HOME"):
        files.read(NAME, None, Selection(download_dir=str(Path(os.devnull, "cache"))))


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_K_M"])
def test_gguf_on_the_hub_is_named(hub, name):
    hub.files = {"model-Q4_K_M.gguf": b"GGUF", "README.md": b"Hello"}
    assert "is GGUF" in messages(examine(name, imagined("1x16"))[0], "fault")


@pytest.mark.parametrize(("name", "status"), [(NAME, 0), ("other/model", 1)])
def test_no_secret_is_printed(hub, name, status):
    command = [sys.executable, "-m", "inference_patches", "doctor", name, "--gpus=2x16", "--json"]
    environment = os.environ | hub.environment | {"VLLM_API_KEY": mock.PASSWORD}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status and json.loads(result.stdout)["ok"] == (not status)
    assert ("the hub does not give it" if status else "channel FP8") in result.stdout
    assert mock.PASSWORD not in result.stdout + result.stderr and "Traceback" not in result.stderr
