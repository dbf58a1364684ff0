"""out = x @ weight.T for FP16 activations and a packed weight, summed in FP32."""

import torch
from torch.nn.functional import pad

from inference_patches import envs
from inference_patches.formats import packed
from inference_patches.formats.packed import PackedWeight
from inference_patches.ops import library
from inference_patches.runtime import devices, native, workspace

# Up to here the kernels read the packed weight themselves; above, cuBLAS reads an FP16 copy.
MAX_KERNEL_TOKENS = native.limit("mma_tokens")
_CHUNK_ALIGNMENT = 32  # rows, which keeps cuBLAS on its aligned kernels


def prepare(device: torch.device) -> None:
    devices.load("linear", device)
    workspace.reserve(device)


def _chunk_rows(weight: PackedWeight) -> int:
    fitting = workspace.WORKSPACE_BYTES // (2 * weight.padded_columns)
    return fitting - fitting % _CHUNK_ALIGNMENT


def weight_refusal(weight: PackedWeight) -> str | None:
    if reason := packed.layout_refusal(weight):
        return reason
    return None if _chunk_rows(weight) else f"K={weight.columns} does not fit the workspace"


def input_refusal(x: torch.Tensor, weight: PackedWeight) -> str | None:
    if x.dtype != torch.float16:
        return f"x is {x.dtype}, not float16"
    if x.ndim == 0 or x.shape[-1] != weight.columns:
        return f"x has shape {list(x.shape)}, and the weight takes {weight.columns} inputs"
    if x.device != weight.codes.device:
        return f"x is on {x.device}, and the weight on {weight.codes.device}"
    return None


def refusal(x: torch.Tensor, weight: PackedWeight) -> str | None:
    return weight_refusal(weight) or input_refusal(x, weight)


def call_refusal(x: torch.Tensor, weight: PackedWeight) -> str | None:
    """On a GPU the binding checks the weight, in a fraction of the time."""
    return input_refusal(x, weight) if x.is_cuda else refusal(x, weight)


def reference(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    matrix = packed.unpack(weight)[:, : x.shape[-1]]
    if envs.BATCH_INVARIANT.is_on():  # a library's order of summation follows the batch size
        return torch.stack([matrix @ row for row in x.float()]).half()
    return (x.float() @ matrix.T).half()


def reads_packed(x: torch.Tensor) -> bool:
    """Whether our own kernels take these rows."""
    tokens = x.shape[0]
    return tokens > 0 and (tokens <= MAX_KERNEL_TOKENS or envs.BATCH_INVARIANT.is_on())


def on_tensor_cores(x: torch.Tensor) -> bool:
    return x.shape[0] != 1 or envs.BATCH_INVARIANT.is_on()


def native_weight(weight: PackedWeight) -> tuple[object, ...]:
    scales = weight.group_scales, weight.row_scales
    return weight.format, weight.codes, *scales, weight.group_size, weight.zeros


def as_kernel_input(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """Aligned rows of whole groups in the weight's order, copied only if x is not that already."""
    if weight.order is not None:
        x = x.index_select(1, weight.order.view(weight.columns))
    padding = -x.shape[1] % packed.GROUP
    return devices.aligned(pad(x, (0, padding)) if padding else x)


def dequantized(weight: PackedWeight) -> torch.Tensor:
    """[K, N] with K in the packed order, in the workspace until its next use."""
    device, columns = weight.codes.device, weight.padded_columns
    scratch = workspace.get(device)
    dense = scratch.as_strided((columns, weight.rows), (1, columns))
    if not scratch.is_cuda:
        return dense.copy_(as_kernel_input(packed.unpack(weight)[:, : weight.columns], weight).T)
    devices.launch("dequantize", device, native_weight(weight), columns, scratch)
    return dense


def _prefill(x: torch.Tensor, weight: PackedWeight, out: torch.Tensor) -> None:
    # By default torch lets cuBLAS add its split-K partial sums in FP16.
    matmul = torch.backends.cuda.matmul
    allowed = matmul.allow_fp16_reduced_precision_reduction
    matmul.allow_fp16_reduced_precision_reduction = False
    try:
        if (step := _chunk_rows(weight)) >= weight.rows:
            torch.mm(x, dequantized(weight), out=out)
            return
        for start in range(0, weight.rows, step):
            dense = dequantized(weight.row_range(start, start + step))
            torch.mm(x, dense, out=out[:, start : start + step])
    finally:
        matmul.allow_fp16_reduced_precision_reduction = allowed


def launch(
    out: torch.Tensor,
    x: torch.Tensor,
    weight: PackedWeight,
    native_norm: object = None,
    swiglu: bool = False,
) -> None:
    arguments = native_norm, native_weight(weight), swiglu, envs.BATCH_INVARIANT.is_on(), out
    devices.launch("linear", x.device, as_kernel_input(x, weight), *arguments)


def linear_into(out: torch.Tensor, x: torch.Tensor, weight: PackedWeight) -> None:
    """Write to a contiguous `out` of x's leading shape."""
    if reason := call_refusal(x, weight):
        raise ValueError(f"linear: {reason}")
    if x.numel() == 0:
        return
    if x.ndim != 2:
        x, out = x.reshape(-1, weight.columns), out.view(-1, weight.rows)
    if not reads_packed(x):
        _prefill(as_kernel_input(x, weight), weight, out)
    elif x.is_cuda:
        launch(out, x, weight)
    else:
        out.copy_(reference(x, weight))


def _allocate(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.rows))


def _run(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    out = _allocate(x, weight)
    linear_into(out, x, weight)
    return out


_op = library.define("linear(Tensor x, PackedWeight weight) -> Tensor", _run, _allocate)


def linear(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    out: torch.Tensor = _op(x, weight)
    return out
