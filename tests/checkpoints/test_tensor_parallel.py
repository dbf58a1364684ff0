import pytest

from inference_patches.checkpoints.tensor_parallel import read_config, working_sizes
from inference_patches.errors import CheckpointError

NVFP4 = {"config_groups": {"group": {"weights": {"group_size": 16}}}}
QWEN_27B = {
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "intermediate_size": 17408,
}


@pytest.mark.parametrize(
    ("config", "cards", "sizes"),
    [
        ({"text_config": QWEN_27B, "quantization_config": NVFP4}, 16, [1, 2, 4, 8]),
        ({"text_config": QWEN_27B}, 3, [1, 2]),
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 4, [1]),
        (QWEN_27B | {"intermediate_size": 928}, 4, [1, 2, 4]),
        (QWEN_27B | {"intermediate_size": 928, "quantization_config": NVFP4}, 4, [1, 2]),
    ],
)
def test_working_sizes(config, cards, sizes):
    assert working_sizes(config, cards) == sizes


def test_a_broken_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match=r"config\.json of .* cannot be read"):
        read_config(str(tmp_path), None)
