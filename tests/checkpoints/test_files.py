import re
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


@pytest.mark.parametrize("typed", ["model.GGUF", ".", "lost.gguf"])
@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_is_a_fault_that_names_a_checkpoint_to_take(
    checkpoint, tmp_path, capsys, typed, has_config
):
    (tmp_path / "model.GGUF").write_bytes(b"GGUF")
    if has_config:
        shutil.copy(checkpoint / "config.json", tmp_path)
    assert main(["doctor", str(tmp_path / typed)]) == 1
    assert re.search(r"FAULT.* is GGUF.*nvidia/Qwen3\.8", capsys.readouterr().out)


def test_gguf_beside_safetensors_is_left_alone_and_a_file_is_no_folder(folder):
    (folder / "model.gguf").write_bytes(b"GGUF")
    assert files.read(str(folder)).headers
    with pytest.raises(CheckpointError, match="it is a file"):
        files.read(str(folder / SHARD))
