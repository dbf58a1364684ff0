import shutil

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
    ],
)
def test_serve_names_a_broken_file_in_one_line(folder, capsys, monkeypatch, name, damage, message):
    monkeypatch.setattr("os.execv", lambda *arguments: pytest.fail("the server was started"))
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage:
        (folder / name).write_bytes(damage(data))
    assert main(["serve", str(folder)]) == 2
    assert f"{folder / name} {message}" in capsys.readouterr().err.splitlines()[-1]


def test_a_file_that_the_index_leaves_out_counts_only_without_the_index(folder):
    (folder / "other.safetensors").write_bytes(POINTER)
    files.check_shards(folder)
    (folder / INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"other\.safetensors is a Git LFS pointer"):
        files.check_shards(folder)
