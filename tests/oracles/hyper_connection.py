"""transformers' own hyper-connection module, in FP64."""

import torch
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling
from transformers.models.qwen4_exp.configuration_qwen4_exp import Qwen4ExpTextConfig


def _in_fp64(norm, x):
    """The module's `forward`, short of its cast to FP32."""
    return norm._norm(x) * (1 + norm.weight)


def module(norm, down, up, eps):
    lowrank, hidden = up.shape[1], len(up) // 4
    config = Qwen4ExpTextConfig(hidden_size=hidden, hc_lowrank=lowrank, rms_norm_eps=eps)
    layer = modeling.Qwen4ExpTextGatedResidual(config, use_combine=len(down) > lowrank).double()
    state = {
        "hc_norm.weight": norm.expand(4, hidden).flatten() if len(norm) == hidden else norm,
        "input_mix_weight_down.weight": down[:lowrank],
        "input_mix_weight_up.weight": up,
    }
    if len(down) > lowrank:
        state["block_inject_weight.weight"] = down[lowrank:]
    layer.load_state_dict(state)
    layer.hc_norm.forward = lambda x: _in_fp64(layer.hc_norm, x)
    return layer.requires_grad_(False)


def combine(state, block_output, gains):
    """As the decoder layer does between two modules."""
    return state + torch.einsum("ts,th->tsh", gains, block_output).flatten(1)


def roundings(actual, exact):
    """RMS error, in units of that of rounding the exact result to the same dtype."""
    return ((actual.cpu().double() - exact).norm() / (exact.to(actual.dtype) - exact).norm()).item()
