"""A worker extension for `verify range`: the largest FP16 value at each linear, with no graphs."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.layers.linear import LinearBase

from inference_patches.ops import act_and_mul, library, linear, moe


class _Peaks(TorchDispatchMode):
    """Sees our operators, which the decoder calls without going through vLLM's modules."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.peaks: dict[str, float] = {}
        self._names = {p.data_ptr(): n.removesuffix(".weight") for n, p in model.named_parameters()}
        self._last = ""

    def note(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float16 and tensor.numel():
            peak = tensor.abs().max().item()
            self.peaks[name] = max(self.peaks.get(name, 0), math.inf if math.isnan(peak) else peak)

    def note_linear(self, name: str, x: Any, out: Any) -> None:
        self.note(f"{name} input", x)
        self.note(f"{name} output", out)
        self._last = name

    def _note_experts(self, x: torch.Tensor, logits: torch.Tensor, *rest: Any) -> None:
        """What their kernels keep to themselves is worked out again."""
        shared_gate_up, choices, renormalizes, _, gate_up, down, shared_down = rest
        experts = moe.Experts(gate_up, down)
        chosen = moe.route(logits, choices, renormalizes).chosen
        for number in chosen.unique().tolist():
            rows = x[(chosen == number).any(dim=1)]
            for stack, weight in zip(experts, experts.single(number), strict=True):
                out = linear.linear(rows, weight)
                self.note_linear(self._names[stack.codes.data_ptr()], rows, out)
                rows = act_and_mul.activate(out)
        rows = act_and_mul.activate(shared_gate_up)
        name = self._names[shared_down.codes.data_ptr()]
        self.note_linear(name, rows, linear.linear(rows, shared_down))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.__name__.partition(".")[0] if op.namespace == "inference_patches" else None
        if name in ("linear", "fused_linear"):
            *_, weight = library.arguments_of(name, args)
            out = result if name == "linear" else linear.linear(args[0], weight)
            self.note_linear(self._names.get(weight.codes.data_ptr(), "lm_head"), args[0], out)
        elif name == "moe":
            self._note_experts(*library.arguments_of(name, args))
        elif name == "vllm_all_reduce_norm":
            self.note(f"{self._last} output", (result[1] - args[2]).half())  # summed over the ranks
        return result


class RangeRecorder:
    model_runner: Any

    def record_ranges(self) -> bool:
        """Returns whether the server takes images."""
        model = self.model_runner.get_model()
        self._peaks = peaks = _Peaks(model)

        def watch(name: str, module: torch.nn.Module) -> None:
            def note(_: Any, inputs: Any, outputs: Any) -> None:
                outputs = outputs if isinstance(outputs, tuple) else (outputs,)
                if isinstance(module, LinearBase):
                    peaks.note_linear(name, next(iter(inputs), None), outputs[0])
                    return
                for tensor in outputs:  # a residual stream that is FP16
                    peaks.note(f"{name}.stream", tensor)

            module.register_forward_hook(note)

        for name, module in model.named_modules():
            if isinstance(module, LinearBase) or name.rpartition(".")[0].endswith(
                ("layers", "blocks")
            ):
                watch(name, module)
        peaks.__enter__()  # for the rest of this worker's life
        media = self.model_runner.model_config.multimodal_config
        return bool(media and media.get_limit_per_prompt("image"))

    def recorded_ranges(self) -> dict[str, str]:
        """In the order of their first use. As text, since JSON has no infinity."""
        return {name: str(peak) for name, peak in self._peaks.peaks.items()}
