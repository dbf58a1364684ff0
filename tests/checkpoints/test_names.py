import pytest

from inference_patches.checkpoints.names import Patterns, with_draft_from_zero

STORED = "model.language_model.layers.1.linear_attn.in_proj_a"
IN_VLLM = "language_model.model.layers.1.linear_attn.in_proj_a"


@pytest.mark.parametrize("module", [STORED, IN_VLLM])
@pytest.mark.parametrize(
    "pattern",
    [
        STORED,
        "model.layers.1.linear_attn.in_proj_a",
        "layers.1.linear_attn.in_proj_ba",
        "model.language_model.layers.1",
        "in_proj_a",
        "linear_attn.in_proj_a",
        "*layers.1.linear_attn*",
        "model.layers.1.*",
        r"re:.*\.1\..*in_proj_[ab]$",
        r"re:model\.language_model\.layers\.1\.",
        r"re:model\.layers\.1\.",
    ],
)
def test_every_spelling_finds_the_module_and_no_other(module, pattern):
    assert Patterns([pattern]).match(module)
    assert not Patterns([pattern]).match(module.replace("1.linear_attn.in", "11.self_attn.o"))


def test_a_pattern_for_all_but_the_text_model_spares_it():
    outside = Patterns(["re:^(?!.*language_model)"])
    assert outside.match("model.visual.merger.linear_fc1") and not outside.match(STORED)


@pytest.mark.parametrize("number", [0, 48])
def test_a_draft_layer_is_found_however_the_host_numbers_it(number):
    assert with_draft_from_zero(f"mtp.layers.{number}.mlp.gate", 48) == "mtp.layers.0.mlp.gate"
    assert with_draft_from_zero(other := f"model.layers.{number}.mlp.gate", 48) == other
