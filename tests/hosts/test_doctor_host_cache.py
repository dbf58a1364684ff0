"""How large the cache in host memory is, and when there is none."""

import psutil
import pytest

from inference_patches.runtime import host_memory
from inference_patches.runtime.inventory import imagined
from tests.support.doctor import examine, messages
from tests.support.published import write_hollow_27b

pytestmark = pytest.mark.usefixtures("no_gpu")
GIB = 1 << 30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_hollow_27b(tmp_path_factory.mktemp("nvidia"), "nvidia")


@pytest.fixture
def plan(folder, monkeypatch):
    def plan(free_gib, typed=""):
        monkeypatch.setattr(host_memory, "available_bytes", lambda: free_gib * GIB)
        return examine(folder, imagined("2x16"), typed)

    return plan


def test_it_takes_half_of_what_the_server_and_its_tables_leave(plan):
    diagnosis, options = plan(60)
    left = 60 - 4 - diagnosis.model["host_bytes"] / GIB
    assert left / 2 - 0.25 < options["kv_offloading_size"] <= left / 2
    # A token has 68 KiB of keys and values, and each four or five blocks three of states.
    tokens = diagnosis.model["host_cache_tokens"]
    assert 1.6 <= options["kv_offloading_size"] * GIB / (tokens * 69632) <= 1.8
    assert f"{tokens:,} tokens" in messages(diagnosis, "ok")
    assert plan(1000)[1]["kv_offloading_size"] * GIB <= 8 * diagnosis.model["cache_bytes_per_card"]


def test_with_no_room_it_starts_without_and_with_the_same_context(plan):
    (tight, options), (roomy, _) = plan(24), plan(60)
    assert "kv_offloading_size" not in options and "would hold less" in messages(tight, "ok")
    assert tight.model["context"] == roomy.model["context"]


def test_the_owner_sets_it_or_turns_it_off(plan):
    assert plan(60, "--kv-offloading-size 2")[0].model["host_cache_tokens"] < 20000
    assert "host_cache_tokens" not in plan(60, "--kv-offloading-size 0")[0].model
    assert "Ask for less" in messages(plan(60, "--kv-offloading-size 50")[0], "warning")
    assert "Ask for less" in messages(plan(60, "--kv-offloading-size -1")[0], "fault")


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/a/b",
            {"a/b/memory.max": "max", "a/memory.max": "9000", "a/memory.stat": "anon 2000"},
        ),
        ("0::/", {"memory.max": "7500", "memory.stat": "anon 200\nfile 6000\nshmem 300\n"}),
        ("4:memory:/docker/1\n3:cpu:/", {"memory/memory.limit_in_bytes": "7000"}),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MOUNT", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    assert host_memory.available_bytes() == 7000
    (tmp_path / "own").unlink()
    assert 7000 < host_memory.available_bytes() <= psutil.virtual_memory().total
