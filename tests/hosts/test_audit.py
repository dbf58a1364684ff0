"""What `doctor` passes starts with the weights as saved, and the loader makes the same checks."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inference_patches.checkpoints import shards
from inference_patches.cli import main
from inference_patches.errors import SetupError
from inference_patches.runtime.inventory import imagined
from inference_patches.serving import doctor
from tests.oracles import model as oracle
from tests.support import served
from tests.support.checkpoints import LAYERS, altered, small_mistral, with_draft_layer
from tests.support.doctor import examine, messages
from tests.support.loaded import assert_rank_holds_its_slices
from tests.support.published import write_headers

FIRST, SECOND = "model-00001.safetensors", "model-00002.safetensors"
GATE = f"{LAYERS}.0.mlp.gate_proj"
POINTER = "version https://git-lfs.github.com/spec/v1"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def faults(folder, *words):
    return [
        fault.message for fault in doctor.examine(str(folder), words, imagined("1x16"))[0].faults()
    ]


def edit(name, change):
    def apply(folder):
        document = json.loads((folder / name).read_text())
        change(document)
        (folder / name).write_text(json.dumps(document))

    return apply


def text_config(**values):
    return edit("config.json", lambda config: config["text_config"].update(values))


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def keep_tensors(is_kept):
    def apply(folder):
        for file in folder.glob("*.safetensors"):
            save_file({n: t.clone() for n, t in load_file(file).items() if is_kept(n)}, file)

    return apply


def leave_out_of_the_index(index):
    index["weight_map"] = {
        name: file for name, file in index["weight_map"].items() if file != SECOND
    }


def number_the_first_of_two(folder):
    remove(shards.INDEX, SECOND)(folder)
    (folder / FIRST).rename(folder / "model-00001-of-00002.safetensors")


def save_again(folder):
    shutil.copy(folder / FIRST, folder / "model.safetensors")
    remove(shards.INDEX)(folder)


def narrow_the_mlp(config, **more):
    config["text_config"]["intermediate_size"] = 256
    config.update(more)


DAMAGES = {
    "no tokenizer": (remove("tokenizer.json"), r"tokenizer\.json is missing"),
    "half a tokenizer": (cut("tokenizer.json"), r"tokenizer\.json cannot be read"),
    "a pointer for a tokenizer": (
        write("tokenizer.json", POINTER),
        r"tokenizer\.json is a Git LFS",
    ),
    "half its config": (cut("tokenizer_config.json"), r"tokenizer_config\.json cannot be read"),
    "half a template": (cut("chat_template.jinja"), r"chat_template\.jinja cannot be read"),
    "bad sampling defaults": (write("generation_config.json", "{"), r"generation_config\.json can"),
    "no shard and no index": (remove(SECOND, shards.INDEX), r"lacks layers\.\d.* more tensors"),
    "no numbered shard": (number_the_first_of_two, r"model-00002-of-00002\.safetensors is missing"),
    "a shard not indexed": (edit(shards.INDEX, leave_out_of_the_index), f"leaves out {SECOND}"),
    "no layer": (keep_tensors(lambda name: ".layers.2." not in name), r"lacks layers\.2\."),
    "no head": (keep_tensors(lambda name: "lm_head" not in name), r"lacks lm_head\.weight\."),
    "a second save": (save_again, r"is in both .* and model\.safetensors, and no model"),
    "a narrower MLP": (
        text_config(intermediate_size=256),
        r"is \[\d+, \d+\] in the checkpoint, and",
    ),
    "fewer heads": (text_config(linear_num_value_heads=4), r"linear_attn.* config\.json describes"),
    "fewer words": (text_config(vocab_size=900), r"describes \[900, 256\]"),
    "fewer layers": (
        text_config(num_hidden_layers=3, layer_types=["linear_attention"] * 3),
        r"holds layers\.3\..* has no place",
    ),
    "endless layers": (text_config(num_hidden_layers=10**9, layer_types=None), "has a wrong one"),
    "endless drafts": (text_config(mtp_num_hidden_layers=10**6), "layers is 1,000,000"),
    "endless experts": (text_config(num_experts=10**9), "num_experts is 1,000,000,000"),
    "an endless tower": (
        edit("config.json", lambda config: config["vision_config"].update(depth=10**6)),
        "depth is 1,000,000",
    ),
    **{
        f"a narrower MLP, and an auto_map of {len(code)}": (
            edit("config.json", lambda c, code=code: narrow_the_mlp(c, auto_map=code)),
            r"is \[\d+, \d+\] in the checkpoint, and",
        )
        for code in ({}, {"AutoModel": "modeling.Model"})
    },
    "a word for a number": (text_config(head_dim="abc"), r"has a wrong one .*head_dim"),
    "deep JSON": (write("config.json", "[" * 200_000), r"config\.json cannot be read"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_doctor_and_the_loader_name_the_same_fault(load, folder, damage):
    change, message = DAMAGES[damage]
    change(folder)
    with pytest.raises(SetupError, match=message) as raised:
        load(folder)
    assert faults(folder) == [str(raised.value)]


def test_an_unreadable_folder_is_named(folder, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(
        os, "listdir", lambda path, real=os.listdir: (refuse if path == folder else real)(path)
    )
    assert faults(folder) == [
        f"{folder} cannot be read: Permission denied. Give this user access to it."
    ]


def test_another_architectures_tensors_are_held_to_its_config_too(tmp_path):
    folder = small_mistral(tmp_path)
    assert not faults(folder)
    keep_tensors(lambda name: ".layers.1." not in name)(folder)
    assert "lacks layers.1." in faults(folder)[0]
    edit("config.json", lambda config: config.update(intermediate_size=128))(folder)
    assert "config.json describes" in faults(folder)[0]


@pytest.mark.parametrize(
    "change",
    [
        remove("preprocessor_config.json", "video_preprocessor_config.json"),
        keep_tensors(lambda name: "visual" not in name),
    ],
)
def test_the_vision_tower_is_judged_only_if_it_is_loaded(load, folder, change):
    change(folder)
    assert faults(folder) and not faults(folder, "--language-model-only")
    assert_rank_holds_its_slices(load(folder).model, folder, 1, 0)


def test_a_checkpoint_that_says_it_has_no_tower_is_served_without_images(load, folder):
    keep_tensors(lambda name: "visual" not in name)(folder)
    assert "Serve it with --language-model-only" in faults(folder)[0]
    remove("preprocessor_config.json", "video_preprocessor_config.json")(folder)
    edit("config.json", lambda config: config.update(language_model_only=True))(folder)
    assert doctor.examine(str(folder), (), imagined("1x16"))[1].options["language_model_only"]
    assert load(
        folder, language_model_only=False
    ).config.model_config.multimodal_config.language_model_only


@pytest.mark.parametrize(
    "roots",
    [
        {"model.visual.": "model.language_model.visual."},
        {"model.language_model.": "model.language_model.language_model.language_model."},
        {"model.language_model.": "model.", "model.visual.": "visual."},
        {"model.language_model.": "language_model.", "lm_head.": "language_model.lm_head."},
    ],
    ids=str,
)
def test_a_tensor_loads_under_any_root_that_the_doctor_passes(load, checkpoint, tmp_path, roots):
    def rename(tensors, config):
        for name in list(tensors):
            if root := next(filter(name.startswith, roots), None):
                tensors[roots[root] + name.removeprefix(root)] = tensors.pop(name)

    folder = altered(checkpoint, tmp_path / "model", rename)
    assert not faults(folder)
    model, stored = load(folder, language_model_only=False).model, oracle.stored_tensors(checkpoint)
    assert_rank_holds_its_slices(model, checkpoint, 1, 0)
    assert model.visual.pos_embed.weight.equal(stored["model.visual.pos_embed.weight"].half())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"architectures": ["Qwen3_8ForConditionalGeneration"]}, '["Qwen3_5ForConditionalGen'),
        ({"architectures": None}, "none is named"),
        ({"model_type": "qwen3_8"}, '{"model_type": "qwen3_5"}'),
        ({"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "--trust-remote-code"),
    ],
)
def test_a_model_that_vllm_does_not_know_is_one_fault(folder, values, message):
    edit("config.json", lambda config: config.update(values))(folder)
    assert [message in fault for fault in faults(folder)] == [True]


@pytest.mark.parametrize(
    ("values", "typed", "reason"),
    [
        ({}, "--load-format=dummy", "not loaded from safetensors"),
        ({"architectures": ["InternLM2ForCausalLM"]}, "", "transformers lacks its architecture"),
    ],
)
def test_a_comparison_that_cannot_be_made_gets_a_warning(tmp_path, values, typed, reason):
    edit("config.json", lambda config: config.update(values))(small_mistral(tmp_path))
    diagnosis, options = examine(tmp_path, imagined("1x16"), typed)
    assert options and reason in messages(diagnosis, "warning")


@pytest.mark.parametrize("is_known", [False, True])
def test_a_files_text_cannot_steer_the_terminal(folder, capsys, is_known):
    named = ["\x1b]0;title\a\x9b2J\r\nok      forged\u202e"]
    named += ["Qwen3_5ForConditionalGeneration"] * is_known
    edit("config.json", lambda config: config.update(architectures=named))(folder)
    assert main(["doctor", str(folder), "--gpus=1x16"]) == (not is_known)
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable() and r"\x9b2J\r\nok      forged" in printed


def test_the_draft_is_judged_only_if_it_is_loaded(load, checkpoint, tmp_path):
    assert "Serve it with no MTP" in faults(checkpoint, *served.MTP)[0]
    whole = with_draft_layer(checkpoint, tmp_path / "whole")
    assert not faults(whole, *served.MTP)
    codes = {"mtp.fc.weight": torch.ones(256, 64, dtype=torch.int8)}
    broken = altered(whole, tmp_path / "broken", lambda tensors, _: tensors.update(codes))
    assert "mtp.fc" in faults(broken, *served.MTP)[0] and not faults(broken)
    assert load(broken).report == load(checkpoint).report


def test_a_missing_shard_that_holds_only_the_draft_is_no_fault(load, folder):
    edit(
        shards.INDEX, lambda index: index["weight_map"].update({"mtp.fc.weight": "mtp.safetensors"})
    )(folder)
    assert not faults(folder) and "mtp.safetensors is missing" in faults(folder, *served.MTP)[0]
    assert_rank_holds_its_slices(load(folder).model, folder, 1, 0)


@pytest.mark.parametrize("stale", [FIRST, SECOND])
def test_of_two_copies_the_index_decides(load, checkpoint, folder, stale):
    other = FIRST if stale == SECOND else SECOND
    copies = {
        name: tensor.flip(0)
        for name, tensor in load_file(folder / other).items()
        if tensor.dtype == torch.bfloat16
    }
    save_file({n: t.clone() for n, t in load_file(folder / stale).items()} | copies, folder / stale)
    assert copies and not faults(folder)
    assert_rank_holds_its_slices(load(folder, 2, 1).model, checkpoint, 2, 1)


def test_macos_leftovers_are_skipped(load, checkpoint, folder):
    remove(shards.INDEX)(folder)
    (folder / f"._{FIRST}").write_bytes(b"\0\5\26\7" + bytes(4092))
    assert not faults(folder)
    assert_rank_holds_its_slices(load(folder).model, checkpoint, 1, 0)


def test_a_shard_larger_than_memory_is_read(tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    headers = [("huge", ("U8", [4 * memory])), ("small", ("F32", [2, 3]))]
    write_headers(tmp_path / "model.safetensors", headers)
    with Path(tmp_path, "model.safetensors").open("r+b") as file:
        file.seek(-24, os.SEEK_END)
        file.write(torch.arange(6.0).numpy().tobytes())
    (shard,) = shards.read(tmp_path, lambda name: True)
    assert dict(shard.tensors())["small"].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0.97, 1), (0.3, 0.4)])
def test_an_unfinished_download_stops_the_load(load, folder, start, stop):
    data = bytearray((folder / FIRST).read_bytes())
    hole = slice(int(start * len(data)), int(stop * len(data)))
    data[hole] = bytes(hole.stop - hole.start)
    (folder / FIRST).write_bytes(data)
    with pytest.raises(SetupError, match=f"{FIRST} holds only zeros"):
        load(folder)


def test_weights_that_are_zero_on_purpose_load(load, checkpoint, tmp_path):
    def zero(tensors, config):
        tensors[f"{GATE}.weight_packed"].zero_()
        tensors[f"{LAYERS}.3.self_attn.o_proj.weight"].view(torch.uint8).zero_()
        tensors["model.language_model.embed_tokens.weight"][-90:] = 0

    folder = altered(checkpoint, tmp_path / "model", zero)
    assert_rank_holds_its_slices(load(folder).model, folder, 1, 0)
