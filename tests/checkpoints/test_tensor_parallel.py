import pytest
import torch

from inference_patches.checkpoints import declaration
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.shards import Header
from inference_patches.checkpoints.tensor_parallel import working_sizes
from inference_patches.checkpoints.text_config import TextConfig

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}, torch.uint8, 2
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}, torch.float8_e4m3fn, 1
PLAIN = None, torch.bfloat16, 1
QWEN_27B = {
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "intermediate_size": 17408,
}


@pytest.mark.parametrize(
    ("changes", "stored", "cards", "sizes"),
    [
        ({}, NVFP4, 16, [1, 2, 4, 8]),
        ({}, PLAIN, 3, [1, 2]),
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, PLAIN, 4, [1]),
        ({"intermediate_size": 928}, PLAIN, 4, [1, 2, 4]),
        ({"intermediate_size": 928}, NVFP4, 4, [1, 2]),
        ({"intermediate_size": 768}, NVFP4, 4, [1, 2, 4]),
        ({"intermediate_size": 768}, BLOCK_FP8, 4, [1, 2, 4]),
        ({"intermediate_size": 928}, BLOCK_FP8, 4, [1, 2]),
    ],
)
def test_working_sizes(changes, stored, cards, sizes):
    text, (declared, dtype, per_byte) = QWEN_27B | changes, stored
    down = Header(dtype, [64, text["intermediate_size"] // per_byte])
    layout = Layout(declaration.read(declared), {"model.layers.0.mlp.down_proj.weight": down})
    assert working_sizes(TextConfig.read({"text_config": text}), layout, cards) == sizes
