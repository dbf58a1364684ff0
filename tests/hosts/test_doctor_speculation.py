"""Which speculation a start gets."""

import dataclasses
import json

import pytest
from safetensors.torch import load_file, save_file

from inference_patches.runtime.inventory import imagined
from inference_patches.synthetic import shapes
from inference_patches.synthetic.drafter import write_drafter
from tests.support.checkpoints import altered, with_draft_layer
from tests.support.doctor import examine, messages
from tests.support.drafting import SMALL

pytestmark = pytest.mark.usefixtures("no_gpu")
CARD = imagined("1x16")


@pytest.fixture(scope="module")
def drafting(checkpoint, tmp_path_factory):
    return with_draft_layer(checkpoint, tmp_path_factory.mktemp("draft") / "model")


@pytest.mark.parametrize(
    ("typed", "schedule"),
    [
        ("mtp:3", [(1, 8, 3), (9, 16, 1), (17, 17, 0)]),
        (" MTP : 7", [(1, 4, 7), (5, 8, 3), (9, 16, 1), (17, 17, 0)]),
        ("mtp:1", [(1, 16, 1), (17, 17, 0)]),
    ],
)
def test_mtp_comes_with_the_prefix_cache_and_fewer_drafts_for_more_clients(
    drafting, typed, schedule
):
    diagnosis, options = examine(drafting, CARD, speculation=typed)
    config = options["speculative_config"]
    assert (config["method"], config["num_speculative_tokens"]) == ("mtp", schedule[0][2])
    assert list(map(tuple, config["num_speculative_tokens_per_batch_size"])) == schedule
    assert options["enable_prefix_caching"] and diagnosis.model["draft_routes"]


@pytest.mark.parametrize("typed", [None, "mtp"])
def test_by_default_the_depth_adapts(drafting, typed):
    diagnosis, options = examine(drafting, CARD, speculation=typed)
    assert diagnosis.model["speculation"] == "MTP with up to 7 drafts, and 15 with a lookup"
    assert "num_speculative_tokens_per_batch_size" not in options["speculative_config"]


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"speculation": "off"}, "off"),
        ({"typed": "-pp 2"}, "pipeline stages"),
        ({"typed": "--enable-prompt-embeds"}, "--enable-prompt-embeds is given"),
    ],
)
def test_it_stays_off_and_says_why(drafting, choice, reason):
    diagnosis, options = examine(drafting, imagined("2x16"), **choice)
    (said,) = (finding.message for finding in diagnosis.findings if finding.check == "speculation")
    assert reason in said and "speculative_config" not in options


def test_a_damaged_draft_layer_stops_only_a_start_that_asks_for_it(drafting, tmp_path):
    folder = altered(drafting, tmp_path / "model", lambda tensors, _: tensors.pop("mtp.fc.weight"))
    diagnosis, options = examine(folder, CARD)
    assert "speculative_config" not in options and "mtp.fc" in messages(diagnosis, "warning")
    assert "mtp.fc" in messages(examine(folder, CARD, speculation="mtp")[0], "fault")


def test_vllms_own_option_wins(drafting):
    typed = "-sc.method suffix -sc.num_speculative_tokens 5"
    diagnosis, options = examine(drafting, CARD, typed, speculation="mtp")
    assert options["speculative_config"] == {"method": "suffix", "num_speculative_tokens": 5}
    assert "has no effect" in messages(diagnosis, "warning")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("mtp:0", "1 to 15 drafts"),
        ("mtp:three", "takes off, mtp"),
        ("", "takes off, mtp"),
        ("dflash2:./nowhere", "nowhere"),
        ("dflash2:{}", "is no DFlash2"),
    ],
)
def test_a_bad_choice_is_one_fault(drafting, typed, message):
    diagnosis, _ = examine(drafting, CARD, speculation=typed.format(drafting))
    assert [message in fault.message for fault in diagnosis.faults()] == [True]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_dflash2_needs_no_draft_layer(checkpoint, tmp_path, ranks):
    write_drafter(tmp_path, SMALL, shapes.DEMO)
    diagnosis, options = examine(
        checkpoint, imagined(f"{ranks}x16"), speculation=f"dflash2:{tmp_path}"
    )
    assert diagnosis.model["speculation"].startswith("DFlash2 with up to 7 drafts")
    assert options["speculative_config"]["model"] == str(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("another model's", "whose hidden size is 512, not 256"),
        ("a lost tensor", "fc.weight is missing"),
        ("a lost value", "lacks a value"),
    ],
)
def test_a_drafter_that_cannot_run_is_one_fault(checkpoint, tmp_path, damage, message):
    hidden = 512 if damage == "another model's" else 256
    write_drafter(tmp_path, SMALL, dataclasses.replace(shapes.DEMO, hidden=hidden))
    if damage == "a lost tensor":
        tensors = load_file(tmp_path / "model.safetensors")
        kept = {name: t.clone() for name, t in tensors.items() if name != "fc.weight"}
        save_file(kept, tmp_path / "model.safetensors")
    if damage == "a lost value":
        config = json.loads((tmp_path / "config.json").read_text())
        del config["dflash_config"]["target_layer_ids"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    diagnosis, _ = examine(checkpoint, CARD, speculation=f"dflash2:{tmp_path}")
    assert [message in fault.message for fault in diagnosis.faults()] == [True]


@pytest.mark.parametrize("typed", ["--max-num-batched-tokens 512", "--no-enable-chunked-prefill"])
def test_prefix_caching_stays_off_where_a_chunk_holds_no_block(drafting, typed):
    assert not examine(drafting, CARD, typed)[1].get("enable_prefix_caching")
