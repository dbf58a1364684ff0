from inference_patches.formats.quantize import pack
from inference_patches.ops import moe
from tests.oracles.weights import dense, random_stored


def random_experts(format, count, hidden, width, device):
    """Packed, and each stack in FP64."""
    stored = [
        random_stored(format, *size, device, count)
        for size in ((count * 2 * width, hidden), (count * hidden, width))
    ]
    exact = [dense(stack).to(device).unflatten(0, (count, -1)) for stack in stored]
    return moe.Experts(*map(pack, stored)), *exact
