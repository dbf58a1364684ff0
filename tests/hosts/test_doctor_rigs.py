"""What the doctor plans for the rigs that people have."""

import re
from pathlib import Path

import pytest
import torch

from inference_patches.runtime import devices, inventory
from inference_patches.runtime.inventory import imagined
from inference_patches.runtime.ranks import link_trial
from inference_patches.runtime.ranks.link_trial import Outcome
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.serving import doctor
from tests.support import newer_host
from tests.support.doctor import examine, messages
from tests.support.published import write_hollow_27b

pytestmark = [pytest.mark.usefixtures("no_gpu"), newer_host.NEEDED]
README = (Path(__file__).parents[2] / "README.md").read_text()
HOST_EMBEDDING = "VLLM_SM70_HOST_EMBEDDING"
NO_P2P, NO_SHM = "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("nvidia", "unsloth")}
    return {name: write_hollow_27b(folder, name) for name, folder in folders.items()}


def test_the_readmes_table_is_the_doctors(published):
    rows = re.findall(r"^\| (\d) x (\d+) GB \| `(\w+)/[^|]+\| ([\d,]+) \| (.+) \|$", README, re.M)
    assert len(rows) == 5
    for count, size, publisher, context, images in rows:
        diagnosis, options = examine(published[publisher], imagined(f"{count}x{size}"))
        assert f"{diagnosis.model['context']:,}" == context and options["speculative_config"]
        scaled = "Scaled down" if "mm_processor_kwargs" in options else "Yes"
        assert images == ("No" if options.get("language_model_only") else scaled)


@pytest.mark.parametrize("cards", ["1x32", "2x16"])
def test_a_small_rig_holds_an_agents_context_with_drafts_and_a_16_bit_cache(published, cards):
    diagnosis, options = examine(published["nvidia"], imagined(cards))
    assert options["max_model_len"] == diagnosis.model["context"] >= 100_000
    assert options["speculative_config"]["method"] == "mtp" and options["enable_prefix_caching"]
    assert "kv_cache_dtype" not in options and diagnosis.environment[HOST_EMBEDDING] == "1"


def test_a_large_rig_gives_up_nothing(published):
    diagnosis, options = examine(published["unsloth"], imagined("4x32"))
    assert options["max_model_len"] == "auto" and HOST_EMBEDDING not in diagnosis.environment
    assert options["speculative_config"]["draft_lm_head_quantization"] == "nvfp4"
    assert not options.keys() & {"language_model_only", "mm_processor_kwargs"}
    assert "context_gains" not in diagnosis.model


def test_each_way_to_more_context_gives_what_is_promised(published):
    for cards, ways in (("1x32", 3), ("2x16", 2)):
        plain, _ = examine(published["nvidia"], imagined(cards))
        assert len(plain.model["context_gains"]) == ways
        for typed, gain in plain.model["context_gains"].items():
            choice = "off" if "--speculation off" in typed else None
            typed = typed.removeprefix("--speculation off")
            longer, _ = examine(published["nvidia"], imagined(cards), typed, speculation=choice)
            assert (
                longer.model["context"]
                == plain.model["context"] + gain
                > plain.model["context"] + 8192
            )


def test_the_users_flag_keeps_the_embedding_on_the_cards(published, monkeypatch):
    moved, _ = examine(published["nvidia"], imagined("1x32"))
    monkeypatch.setenv(HOST_EMBEDDING, "0")
    kept, _ = examine(published["nvidia"], imagined("1x32"))
    assert HOST_EMBEDDING not in kept.environment and kept.model["context"] < moved.model["context"]


def test_speculation_goes_before_the_context_unless_it_is_asked_for(published):
    cards = imagined("1x26")
    diagnosis, options = examine(published["unsloth"], cards)
    assert "speculative_config" not in options and "insists" in messages(diagnosis, "warning")
    insisted, options = examine(published["unsloth"], cards, speculation="mtp")
    assert options["speculative_config"] and insisted.model["context"] < diagnosis.model["context"]


def test_slower_links_and_fewer_cards_lower_the_estimate(published):
    rigs = "4x32", "4x32:pairs", "4x32:pcie", "2x32", "2x32:pcie", "1x32"
    found = [examine(published["unsloth"], imagined(rig)) for rig in rigs]
    times = [diagnosis.model["v100_estimate"]["token_ms"] for diagnosis, _ in found]
    assert times == sorted(set(times)) and 8.3 <= times[0] <= 8.8  # as in measurements.md
    assert all("an estimate, not measured" in messages(d, "ok") for d, _ in found)
    assert ["disable_custom_all_reduce" in o for _, o in found] == [":" in rig for rig in rigs]
    assert "NVLink joins ranks 0-1, 2-3; PCIe joins" in messages(found[1][0], "ok")


@pytest.mark.parametrize(("cards", "stages", "ranks"), [(3, 3, 1), (6, 3, 2)])
def test_an_idle_card_is_named_and_the_advice_uses_it(published, cards, stages, ranks):
    rig = imagined(f"{cards}x16")
    warnings = messages(examine(published["nvidia"], rig)[0], "warning")
    assert f"of {cards} would stay idle" in warnings and f"`-pp {stages}`" in warnings
    diagnosis, options = examine(published["nvidia"], rig, f"-pp {stages}")
    assert options["tensor_parallel_size"] == ranks and "idle" not in messages(diagnosis, "warning")


def test_two_machines_share_the_ranks_and_leave_the_memory_to_vllm(published):
    diagnosis, options = examine(published["nvidia"], imagined("2x16"), "--nnodes 2")
    assert (options["tensor_parallel_size"], options["max_model_len"]) == (4, -1)  # auto
    assert "several machines" in str(diagnosis.model["routes"]["all-reduce"])


PAIRS = Wiring.in_pairs(4, Link.PCIE)


@pytest.mark.parametrize(
    ("wiring", "hangs_without", "status", "said"),
    [
        (Wiring.uniform(4), [], "ok", "NVLink joins all ranks, and an exchange is right"),
        (PAIRS, [], "ok", "PCIe joins ranks 0-2, 0-3, 1-2, 1-3"),
        (
            Wiring(4, PAIRS.offered, ((0, 3),)),
            [],
            "warning",
            "between ranks 0-3. Turning off IOMMU",
        ),
        (Wiring(4, PAIRS.offered, ((0, 1),)), [], "warning", "nvidia-smi nvlink"),
        (Wiring.uniform(4, Link.HOST), [NO_P2P], "ok", "host memory joins all ranks"),
        (None, [NO_P2P, NO_SHM], "warning", "Not used: an exchange through it failed"),
        (None, ["a cure that we lack"], "fault", "IOMMU"),
    ],
)
def test_the_links_decide(monkeypatch, checkpoint, wiring, hangs_without, status, said):
    def trial(exchange, cards, environment):
        if not set(hangs_without) <= environment.keys():
            return Outcome("did not finish in 60 s")
        return Outcome("failed" if exchange == "peer memory" and not wiring else None, wiring)

    monkeypatch.setattr(devices, "gpus", lambda: [torch.device("cuda", i) for i in range(4)])
    monkeypatch.setattr(inventory, "visible", lambda: imagined("4x16"))
    monkeypatch.setattr(link_trial, "run", trial)
    monkeypatch.setattr(doctor.software, "check_volta_code", lambda *args, **kwargs: None)
    diagnosis, command = doctor.examine(str(checkpoint))
    assert said in messages(diagnosis, status) and (command is None) == (status == "fault")
    if command:
        assert ("--disable-custom-all-reduce" in command.arguments) == (wiring != Wiring.uniform(4))
        assert [name for name in command.environment if "DISABLE" in name] == hangs_without
        (all_reduce,) = diagnosis.model["routes"]["all-reduce"]
        assert all_reduce.startswith("peer memory") == bool(wiring)
