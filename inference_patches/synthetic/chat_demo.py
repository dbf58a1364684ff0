"""A small chat model from the hub, rounded to FP8 and NVFP4 as the large checkpoints are."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from inference_patches.checkpoints import hub
from inference_patches.synthetic import configs
from inference_patches.synthetic.writer import stored_tensors

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COPIED = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
# Only gate and up go to 4 bits, since so small a model has little accuracy to spare.
_PATTERNS = {"fp8": [r".*\.(q|k|v|o|down)_proj$"], "nvfp4": [r".*\.(gate|up)_proj$"]}


def write_checkpoint(folder: Path) -> None:
    with hub.client(SOURCE) as client:
        wanted = [*_COPIED, "config.json", "model.safetensors"]
        source = Path(client.snapshot_download(SOURCE, allow_patterns=wanted))
    folder.mkdir()
    for name in _COPIED:
        shutil.copyfile(source / name, folder / name)
    tensors: dict[str, torch.Tensor] = {}
    for name, values in load_file(source / "model.safetensors").items():
        format = configs.format_of(name.removesuffix(".weight"), _PATTERNS)
        tensors |= stored_tensors(name, values.float(), format)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = configs.quantization_config(_PATTERNS, ["lm_head"])
    (folder / "config.json").write_text(json.dumps(config, indent=1))
