import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading

import pytest

from inference_patches.checkpoints import files
from inference_patches.cli import main
from inference_patches.errors import CheckpointError

SHARD, INDEX = "model-00002.safetensors", "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SHARD, lambda data: data[:-1], "is cut short"),
        (SHARD, lambda data: data[:100], "is cut short"),
        (SHARD, lambda data: b"", "is cut short"),
        (SHARD, lambda data: POINTER, "is a Git LFS pointer"),
        (SHARD, None, "is missing"),
        (INDEX, lambda data: b"{}", "has no weight_map"),
        ("config.json", lambda data: data[:-5], "cannot be read"),
        (
            "config.json",
            lambda data: b"\xef\xbb\xbf" + data,
            "cannot be read: Unexpected UTF-8 BOM",
        ),
        ("config.json", lambda data: b"[]", "holds no JSON object"),
        ("config.json", lambda data: b"{}", "names no model"),
    ],
)
def test_serve_and_doctor_name_a_broken_file_in_one_line(
    folder, capsys, monkeypatch, name, damage, message
):
    monkeypatch.setattr("os.execv", lambda *arguments: pytest.fail("the server was started"))
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage:
        (folder / name).write_bytes(damage(data))
    assert main(["serve", str(folder)]) == 2
    assert f"{folder / name} {message}" in capsys.readouterr().err.splitlines()[-1]
    assert main(["doctor", str(folder)]) == 1
    assert f"FAULT   checkpoint   {folder / name} {message}" in capsys.readouterr().out


def test_a_folder_with_no_weights_is_named(folder):
    for file in folder.glob("model*"):
        file.unlink()
    with pytest.raises(CheckpointError, match=r"model\.safetensors is missing"):
        files.read(str(folder))


def test_a_file_that_the_index_leaves_out_counts_only_without_the_index(folder):
    (folder / "other.safetensors").write_bytes(POINTER)
    assert "lm_head.weight" in files.read(str(folder)).headers
    (folder / INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"other\.safetensors is a Git LFS pointer"):
        files.read(str(folder))


@pytest.fixture
def hub(checkpoint, tmp_path):
    """A hub on loopback that has one model. Yields its environment and the bytes that it sent."""
    sent = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            files_there = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
            listed = [
                {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": name}
                for name, data in files_there.items()
            ]
            body = files_there.get(self.path.rpartition("/")[2])
            if self.path.startswith("/api/models/some/model"):
                model = {"id": "some/model", "sha": 40 * "0", "siblings": listed}
                body = json.dumps(listed if "/tree/" in self.path else model).encode()
            self.send_response(200 if body and "/some/model" in self.path else 404)
            if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                body = body[int(span[1]) : int(span[2]) + 1]
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("X-Repo-Commit", 40 * "0")
            if not body and "/some/model" in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if body and self.command == "GET":
                sent.append(self.wfile.write(body))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://user:hunter2@127.0.0.1:{server.server_port}"
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_hunter2"}
        yield os.environ | settings | {"NO_PROXY": "127.0.0.1", "VLLM_API_KEY": "hunter2"}, sent
        server.shutdown()


@pytest.mark.parametrize(("name", "status"), [("some/model", 0), ("other/model", 1)])
def test_a_hub_name_is_read_from_its_headers_and_no_secret_is_printed(
    hub, checkpoint, name, status
):
    environment, sent = hub
    command = [sys.executable, "-m", "inference_patches", "doctor", name, "--gpus=2x16"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status
    assert ("the hub does not give it" if status else "channel FP8") in result.stdout
    assert "hunter2" not in result.stdout + result.stderr and "Traceback" not in result.stderr
    assert sum(sent) < sum(file.stat().st_size for file in checkpoint.iterdir()) / 10
