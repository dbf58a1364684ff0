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
from tests.support.doctor import examine, messages
from tests.support.published import write_hollow_27b

pytestmark = pytest.mark.usefixtures("no_gpu")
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
    assert diagnosis.model["context"] >= 100_000
    assert options["max_model_len"] == "auto"  # since graphs and NCCL may take more than we count
    assert options["speculative_config"]["method"] == "mtp" and options["enable_prefix_caching"]
    assert "kv_cache_dtype" not in options and diagnosis.environment[HOST_EMBEDDING] == "1"


def test_a_large_rig_gives_up_nothing(published):
    diagnosis, options = examine(published["unsloth"], imagined("4x32"))
    assert options["max_model_len"] == "auto" and HOST_EMBEDDING not in diagnosis.environment
    assert options["speculative_config"]["speculator_options"]["screen"]
    assert not options.keys() & {"language_model_only", "mm_processor_kwargs"}
    assert "context_gains" not in diagnosis.model


def test_each_way_to_more_context_gives_what_is_promised(published):
    for cards, ways in (("1x32", 3), ("2x16", 2)):
        plain, _ = examine(published["nvidia"], imagined(cards))
        assert len(plain.model["context_gains"]) == ways
        for typed, gain in plain.model["context_gains"].items():
            (said,) = (found.message for found in plain.findings if found.check == "more context")
            assert f"{plain.model['context'] + gain:,} tokens in all with {typed}" in said
            choice = "off" if "--speculation off" in typed else None
            typed = typed.removeprefix("--speculation off")
            longer, _ = examine(published["nvidia"], imagined(cards), typed, speculation=choice)
            assert (
                longer.model["context"]
                == plain.model["context"] + gain
                > plain.model["context"] + 8192
            )


@pytest.mark.parametrize("publisher", ["nvidia", "unsloth"])
@pytest.mark.parametrize("cards", ["1x32", "2x16", "2x18", "2x32"])
def test_images_are_on_just_where_an_agents_context_fits_beside_them(published, publisher, cards):
    _, options = examine(published[publisher], imagined(cards))
    seeing, _ = examine(published[publisher], imagined(cards), "--no-language-model-only")
    assert ("language_model_only" not in options) == (seeing.model["context"] >= 102_400)


@pytest.mark.parametrize(
    ("typed", "effect"),
    [
        ("--kv-cache-memory-bytes=9000000000", 1),
        ("--kv-cache-memory-bytes=4G", -1),
        ("--num-gpu-blocks-override=100", -1),
        ("--mamba-ssm-cache-dtype=float16", 1),
        ("--block-size=2048", -1),
        ("--limit-mm-per-prompt.image=2", 0),
        ("--mm-processor-kwargs.max_pixels=262144", 1),
        ("--hf-overrides.text_config.max_position_embeddings=65536", -1),
    ],
)
def test_an_option_that_only_changes_a_size_is_planned(published, typed, effect):
    def planned(words):
        return examine(published["nvidia"], imagined("1x32"), f"--no-language-model-only {words}")

    sized, options = planned(typed)
    plain, _ = planned(f"--max-num-seqs={options['max_num_seqs']}")  # whose logits take room
    change = sized.model["context"] - plain.model["context"]
    assert (change > 0) - (change < 0) == effect and options["speculative_config"]
    assert 2048 * options["max_num_seqs"] <= sized.model["context"] or "overrides" in typed
    held = sized.model["weight_bytes_per_card"] + sized.model["cache_bytes_per_card"]
    assert held < 30 * 2**30


@pytest.mark.parametrize(("size", "said"), [("20G", "too large"), ("100M", "too small")])
def test_a_given_cache_that_cannot_work_is_a_fault(published, size, said):
    diagnosis, _ = examine(published["nvidia"], imagined("1x32"), f"--kv-cache-memory-bytes={size}")
    assert said in messages(diagnosis, "fault")


def test_where_vllm_measures_the_memory_each_sequence_still_has_a_state(published):
    assert examine(published["nvidia"], imagined("2x16"), "-pp 2")[1]["max_num_seqs"] == 16


def test_the_users_flag_keeps_the_embedding_on_the_cards(published, monkeypatch):
    moved, _ = examine(published["nvidia"], imagined("1x32"))
    monkeypatch.setenv(HOST_EMBEDDING, "0")
    kept, _ = examine(published["nvidia"], imagined("1x32"))
    assert HOST_EMBEDDING not in kept.environment and kept.model["context"] < moved.model["context"]


def test_speculation_goes_before_the_context_unless_it_is_asked_for(published):
    cards = imagined("1x25")
    diagnosis, options = examine(published["unsloth"], cards)
    assert "speculative_config" not in options and "insists" in messages(diagnosis, "warning")
    insisted, options = examine(published["unsloth"], cards, speculation="mtp")
    assert options["speculative_config"] and insisted.model["context"] < diagnosis.model["context"]


def test_slower_links_and_fewer_cards_lower_the_estimate(published):
    rigs = "4x32", "4x32:pairs", "4x32:pcie", "2x32", "2x32:pcie", "1x32"
    found = [examine(published["unsloth"], imagined(rig)) for rig in rigs]
    times = [diagnosis.model["v100_estimate"]["token_ms"] for diagnosis, _ in found]
    assert times == sorted(set(times))
    assert all("an estimate, not measured" in messages(d, "ok") for d, _ in found)
    assert ["disable_custom_all_reduce" in o for _, o in found] == [":" in rig for rig in rigs]
    assert "NVLink joins ranks 0-1, 2-3; PCIe joins" in messages(found[1][0], "ok")


def estimate(folder, cards):
    return examine(folder, imagined(cards), speculation="mtp:3")[0].model["v100_estimate"]


def test_the_slow_end_of_the_estimate_is_within_a_tenth_of_what_v100s_have_done(published):
    """As in docs/design/estimates.md. The fork's plain token is left out: it fuses less."""
    one, two, four = (estimate(published["nvidia"], cards) for cards in ("1x32", "2x32", "4x16"))
    assert (one["token_ms"], one["round_ms"]) == pytest.approx((1000 / 34, 36.5), rel=0.1)
    assert four["round_ms"] == pytest.approx(13.0, rel=0.1)
    slowest = [rig["prefill_tokens_per_s_range"][0] for rig in (one, two, four)]
    assert slowest == pytest.approx([1150, 2257, 4170], rel=0.1)
    assert all(rig["token_ms_range"][0] < rig["token_ms"] for rig in (one, two, four))


def test_the_readmes_estimates_are_the_doctors(published):
    span = r"([\d,]+) to ([\d,]+)"
    rows = re.findall(
        rf"^\| (\d) x (\d+) GB, (\w+) \| (\w+)'s \| {span} \| {span} \| {span} \|$", README, re.M
    )
    assert len(rows) == 4
    for count, size, link, publisher, *figures in rows:
        rig = f"{count}x{size}" + ":pcie" * (link == "PCIe")
        said = messages(examine(published[publisher], imagined(rig))[0], "ok")
        assert re.search(
            "{} to {} tokens .* {} to {} rounds .* {} to {} tokens".format(*figures), said
        )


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
