"""The native entry points refuse bad arguments themselves. The device is their last check."""

from operator import attrgetter

import pytest
import torch

from inference_patches.formats import table
from inference_patches.formats.quantize import pack
from inference_patches.ops.linear import native_weight
from inference_patches.runtime import devices, native
from tests.oracles.weights import random_stored


def half(*size):
    return torch.zeros(size, dtype=torch.half)


def attended():
    given = {"cache": cache(), "queries": half(2, 6, 64), "rule": (1.0, 0, True, False)}
    return given | {"gates": half(2, 6, 64), "out": half(2, 6, 64), "scratch": torch.zeros(8)}


def weight(format, rows):
    return native_weight(pack(random_stored(format, rows, 32)))


def hc_inputs(**changes):
    given = {"state": half(2, 64), "output": half(2, 16), "injection": half(2, 4)}
    return tuple((given | changes).values())


def hc_weights(**changes):
    given = {"norm": half(64), "down": half(12, 64), "up": half(64, 8), "eps": 1e-6}
    return tuple((given | changes).values())


def hc_stages(**changes):
    given = {"combined": half(2, 64), "normed": half(2, 64), "lowrank": half(2, 8)}
    return tuple((given | {"injection": half(2, 4), "mixed": half(2, 16)} | changes).values())


def routing(choices):
    return ints(2, choices), torch.zeros(2, choices), half(2, 1)


def shared_expert(width=24, rows=32):
    return half(2, 2 * width), weight("fp8", rows), half(2, 32)


def ints(*size):
    return torch.zeros(size, dtype=torch.int32)


def cache(*size, scales=1):
    return half(*(size or (3, 2, 16, 2, 64))), torch.ones(scales), torch.ones(scales)


def fused_add_rms_norm(tokens):
    return torch.zeros(tokens, 32), half(32), 1e-6, torch.zeros(tokens, 32)


def gdn(inputs=3, value_size=128, longest=1):
    channels = 256 + 2 * value_size
    return {
        "batch": (ints(3), ints(2), ints(2, 1), None, None, 16, longest),
        "cache": (half(4, inputs, channels), torch.zeros(4, 2, value_size, 128), None),
        "layer": (half(channels, 4), torch.zeros(2), half(2)),
        "qkv": half(2, channels),
    }


def screen(tokens=8, parts=1):
    signs, scales = torch.zeros(1, 1, 128, 16, dtype=torch.uint8), torch.zeros(parts, 128)
    return {"screen": (signs, scales, half(1, 128, 32), half(33, 32), tokens)}


def changed(weight, **changes):
    names = "format", "codes", "group_scales", "row_scales", "group_size", "zeros"
    return {"weight": tuple((dict(zip(names, weight, strict=True)) | changes).values())}


FP8, NVFP4, INT4 = weight("fp8", 8), weight("nvfp4", 8), weight("int4 g16 zeros", 8)
VALID = {
    "linear": {
        **{"x": half(2, 32), "norm": None, "weight": NVFP4},
        **{"gated": False, "is_invariant": False, "out": half(2, 8)},
    },
    "dequantize": {"weight": FP8, "columns": 32, "workspace": half(256)},
    "gdn_projection": {
        "x": half(1, 32),
        **{
            "norm": fused_add_rms_norm(1),
            "qkvz": FP8,
            "ba": weight("fp16", 4),
            "is_invariant": False,
        },
        **{"qkv": half(1, 5), "z": half(1, 3), "b": half(1, 2), "a": half(1, 2)},
        "cleared": half(1, 3),
    },
    "gated_norm": {
        **{"x": half(2, 64), "z": half(2, 64), "weight": half(64)},
        **{"eps": 1e-6, "silu": True, "out": half(2, 64)},
    },
    "hc.combine": {"inputs": hc_inputs(), "combined": half(2, 64)},
    "hc.mix": {
        **{"inputs": hc_inputs(), "weights": hc_weights(), "stages": hc_stages()},
        **{"partials": torch.zeros(2, 2, 32), "peers": None, "is_share": False, "partners": None},
    },
    "dsv4_rms.rows": {"x": half(2, 8), "gradient": half(2, 8), "eps": 1e-6, "out": half(2, 8)},
    "dsv4_rms.rope": {
        **{"x": half(2, 3, 512)[:, :2], "eps": 1e-6, "rotations": torch.zeros(5, 64)},
        **{"positions": torch.zeros(2).long(), "out": half(2, 2, 512)},
    },
    "attention.write": {
        "cache": cache(),
        "keys": half(5, 2, 64),
        "values": half(5, 2, 64),
        "slots": ints(5).long(),
    },
    "attention.gather": {
        **{"cache": cache(), "table": ints(2), "first": 9, "length": 32},
        "out": half(2, 24, 2, 64),
    },
    "attention.softmax": {
        **{"cache": cache(), "scores": torch.zeros(2, 3, 8), "sums": torch.zeros(2, 6, 64)},
        **{"stats": torch.zeros(2, 6, 2), "group": 3, "first_seen": 1, "scale": 1.0},
        "is_first": True,
    },
    "attention.decode": {
        **attended(),
        **{"starts": ints(3), "lengths": ints(2), "tables": ints(2, 3)},
        **{"by_address": False, "max_queries": 1},
    },
    "attention.sequence": attended() | {"table": ints(2), "length": 32},
    "gdn_core.convolve": gdn() | {"out": torch.zeros(2, 512)},
    "gdn_core.recur": gdn()
    | {"qkv": torch.zeros(2, 512), "b": half(2, 2), "a": half(2, 2), "out": torch.zeros(2, 256)},
    "gdn_core.step": {
        **gdn(),
        **{"b": half(2, 2), "a": half(2, 2), "z": half(2, 256), "weight": half(128)},
        **{"eps": 1e-6, "silu": True, "arrivals": ints(6)},
        **{"readouts": torch.zeros(2, 256), "out": half(2, 256)},
    },
    "fused_add_rms_norm": {"x": half(2, 32), "norm": fused_add_rms_norm(2), "out": half(2, 32)},
    "all_gather": {"x": half(2, 3).int(), "out": half(2, 4, 3).int(), "peers": None},
    "all_reduce": {
        "x": half(2, 32),
        "norm": None,
        "out": half(2, 32),
        "peers": None,
        "partners": None,
    },
    "act_and_mul": {"x": half(2, 32)[:, 16:], "z": half(2, 16), "silu": True, "out": half(2, 16)},
    "rotary.fused": {
        **{"projected": half(2, 512), "norms": (half(64), half(64), 1e-6)},
        "rotation": (ints(3, 2).long(), ints(8).byte(), half(9, 16)),
        **{"cache": cache(), "slots": ints(2).long()},
        **{"queries": half(2, 2, 64), "gates": half(2, 2, 64)},
    },
    "moe.route": {"logits": half(2, 9), "renormalize": True, "routing": routing(3)},
    "moe.shared_expert": {"shared": shared_expert()},
    "moe.by_pairs": {
        **{"x": half(2, 32), "gate_up": weight("nvfp4", 128), "down": weight("nvfp4", 64)},
        **{"experts": 2, "routing": routing(1), "fused": (half(2, 3), True, shared_expert())},
        **{"inner": half(2, 32), "out": half(2, 32)},
    },
    "moe.grouped": {
        **{"x": half(5, 32), "weight": weight("fp8", 64), "gated": True, "starts": ints(3)},
        **{"places": None, "out": half(5, 16)},
    },
    "indexer.write": {
        **{"projected": half(2, 640), "norms": (half(128), half(128), 1e-6)},
        "rotation": (ints(3, 2).long(), ints(8).byte(), half(9, 16)),
        "tokens": (ints(2), ints(2).long(), ints(2)),
        "ring": (half(3, 4, 136), ints(1, 1), ints(2).long()),
        **{"keys": (half(3, 4, 128), ints(1, 2), ints(2).long()), "queries": half(2, 4, 128)},
    },
    "drafts.screen": {
        **{"x": half(2, 32), "head": FP8, **screen()},
        **{"codes": ints(2, 128).byte(), "terms": torch.zeros(2, 34), "out": ints(2, 256)},
    },
    "sum2": {"a": half(3, 8), "b": half(3, 8), "out": half(3, 8), "peers": None},
}


@pytest.mark.parametrize(
    ("entry_point", "changes", "message"),
    [
        *((name, {}, "must be on a CUDA device") for name in VALID),
        ("linear", {"x": half(2, 32).bfloat16()}, "x must have dtype float16"),
        ("linear", {"x": half(32)}, r"x must have shape \[any, any\], not \[32\]"),
        ("linear", {"x": half(0, 32)}, "x must have shape"),
        ("linear", {"norm": fused_add_rms_norm(2)}, "one token of up to 5120"),
        ("linear", {"weight": weight("fp8", 12), "gated": True}, "multiple of 8 rows"),
        ("linear", {"x": half(2, 64)[:, :32]}, "x must be contiguous"),
        ("linear", {"x": half(65)[1:].view(2, 32)}, "x must be aligned to 16 bytes"),
        ("linear", {"x": half(2, 40)}, "multiple of 16"),
        ("linear", {"x": half(2, 48)}, "weight codes must have shape"),
        ("linear", {"out": half(2, 7)}, r"out must have shape \[2, 8\]"),
        ("linear", changed(FP8, format="int3"), "unknown weight format"),
        ("linear", changed(NVFP4, group_scales=None), "must have group scales"),
        ("linear", changed(NVFP4, group_scales=NVFP4[2][:1]), "group scales must have"),
        ("linear", changed(FP8, row_scales=FP8[3].half()), "row scales must have dtype float32"),
        ("linear", changed(NVFP4, group_size=32), "nvfp4 has no groups of 32"),
        ("linear", changed(NVFP4, zeros=INT4[5]), "no zero points in nvfp4"),
        ("linear", changed(INT4), "must be on a CUDA device"),
        *(("linear", changed(INT4, group_size=n), f"no groups of {n}") for n in (0, 8, 48, -16)),
        ("linear", changed(INT4, group_size=32), r"group scales must have shape \[2, 8\]"),
        ("linear", changed(INT4, zeros=INT4[5][:1]), r"zero points must have shape \[2, 4\]"),
        ("linear", changed(INT4, format="int8"), "codes must have shape"),
        ("dequantize", {"workspace": half(255)}, "workspace must hold 256 values"),
        ("dequantize", {"workspace": half(256).float()}, "workspace must have dtype float16"),
        ("dequantize", {"columns": -16}, "multiple of 16"),
        ("gdn_projection", {"x": half(65, 32)}, "at most 64 rows"),
        ("gdn_projection", {"is_invariant": True}, "on the FP32 cores"),
        ("gdn_projection", {"ba": NVFP4}, "ba must be fp16 or in the format of qkvz"),
        ("gdn_projection", {"qkv": half(1, 8)}, "leave rows of qkvz for z"),
        ("gdn_projection", {"z": half(1, 2)}, r"z must have shape \[1, 3\]"),
        ("gdn_projection", {"b": half(1, 3)}, "half of the rows"),
        ("gdn_projection", {"a": half(1, 1)}, r"a must have shape \[1, 2\]"),
        ("gdn_projection", {"cleared": half(1, 2)}, r"cleared must have shape \[1, 3\]"),
        ("gated_norm", {"x": half(2, 96)}, "64, 128 or 256 wide"),
        ("gated_norm", {"z": half(1, 64)}, "z must have shape"),
        ("gated_norm", {"weight": half(64).float()}, "weight must have dtype"),
        ("gated_norm", {"out": half(64, 2).T}, "out must be contiguous"),
        ("hc.combine", {"inputs": hc_inputs(state=half(2, 64).float())}, "float16 or bfloat16"),
        ("hc.combine", {"inputs": hc_inputs(state=half(17, 64))}, "at most 16 rows"),
        ("hc.combine", {"inputs": hc_inputs(state=half(2, 48))}, "4 streams of a multiple of 8"),
        ("hc.mix", {"inputs": hc_inputs(output=half(2, 16).bfloat16())}, "block_output must have"),
        ("hc.mix", {"inputs": hc_inputs(injection=half(1, 4))}, "injection must have shape"),
        ("hc.mix", {"stages": hc_stages(combined=None)}, "must come together"),
        ("hc.mix", {"stages": hc_stages(lowrank=half(2, 7))}, r"lowrank must have shape \[2, 8\]"),
        ("hc.mix", {"stages": hc_stages(mixed=half(2, 8))}, "mixed must have shape"),
        ("hc.mix", {"weights": hc_weights(norm=half(32))}, "as wide as one stream or as all"),
        ("hc.mix", {"weights": hc_weights(down=half(8, 64))}, "down must have shape"),
        ("hc.mix", {"weights": hc_weights(up=half(64, 328))}, "up to 320"),
        ("hc.mix", {"partials": torch.zeros(1, 2, 32)}, "partials must have shape"),
        ("hc.mix", {"is_share": True}, "on a channel"),
        ("dsv4_rms.rows", {"x": half(2, 24)}, "a power of two from 8"),
        ("dsv4_rms.rows", {"x": half(2, 8).double()}, "float32 or float16 or bfloat16"),
        ("dsv4_rms.rows", {"gradient": half(1, 8)}, "gradient must have shape"),
        ("dsv4_rms.rope", {"x": half(2, 4, 512)[:, ::2]}, "x must be contiguous"),
        ("dsv4_rms.rope", {"x": half(2, 1025)[:, :-1].view(2, 2, 512)}, "x must be aligned"),
        ("dsv4_rms.rope", {"out": half(1, 2, 512).expand(2, 2, 512)}, "not overlap itself"),
        ("dsv4_rms.rope", {"positions": torch.zeros(2)}, "int32 or int64"),
        ("dsv4_rms.rope", {"rotations": torch.zeros(5, 32)}, "rotations must have shape"),
        ("attention.write", {"cache": cache(3, 2, 16, 2, 96)}, "heads of 64, 128 or 256"),
        ("attention.write", {"cache": cache(3, 2, 8, 2, 64)}, "multiple of 16 tokens"),
        ("attention.write", {"cache": cache(scales=3)}, "one for each KV head"),
        ("attention.write", {"values": half(4, 2, 64)}, "values must have shape"),
        ("attention.gather", {"length": 33}, "cover the tokens"),
        ("attention.softmax", {"scores": torch.zeros(2, 7, 8)}, "no more rows than the sums"),
        ("attention.softmax", {"scores": torch.zeros(2, 1, 8196)}, "up to 8192"),
        ("attention.sequence", {"length": 33}, "cover the context"),
        ("attention.sequence", {"length": 1}, "cover the context"),
        ("attention.sequence", {"rule": (1.0, -1, True, False)}, "must be positive"),
        ("attention.decode", {"by_address": True, "max_queries": 2}, "of one query"),
        (
            "attention.decode",
            dict.fromkeys(("queries", "gates", "out"), half(2, 5, 64)),
            "whole number of heads",
        ),
        ("attention.decode", {"starts": ints(2)}, "starts must have shape"),
        ("attention.decode", {"tables": ints(2, 3).long()}, "tables must have dtype int32"),
        ("attention.decode", {"max_queries": 0}, "must be positive"),
        ("gdn_core.convolve", gdn(inputs=2), "at least 3 inputs"),
        ("gdn_core.convolve", gdn(inputs=4), "come with gates"),
        ("gdn_core.recur", gdn(value_size=24), "values of a multiple of 16"),
        ("gdn_core.recur", {"b": half(1, 2)}, "b must have shape"),
        ("gdn_core.step", gdn(longest=17), "at most 16 tokens"),
        ("gdn_core.step", {"arrivals": ints(1)}, "a counter for each"),
        ("gdn_core.step", {"readouts": torch.zeros(1, 256)}, "readouts must have shape"),
        ("fused_add_rms_norm", {"x": half(2, 8208)}, "up to 8192"),
        ("fused_add_rms_norm", {"norm": fused_add_rms_norm(1)}, "residual must have shape"),
        ("all_gather", {"out": half(2, 4, 2).int()}, "out must have shape"),
        ("all_reduce", {"x": half(2, 24)}, "a multiple of 16 wide"),
        ("act_and_mul", {"x": half(2, 20)[:, :16]}, "x must be aligned"),
        ("rotary.fused", {"projected": half(2, 448)}, "projected must have shape"),
        ("rotary.fused", {"cache": cache(3, 2, 16, 1, 128)}, "as wide as the queries'"),
        ("rotary.fused", {"gates": None}, r"projected must have shape \[2, 384\]"),
        ("rotary.fused", {"gates": None, "queries": None}, r"must have shape \[2, 256\]"),
        ("moe.route", {"logits": half(2, 514)}, "at most 512 experts"),
        ("moe.route", {"logits": half(2, 3)}, "at most 32 of the experts"),
        ("moe.by_pairs", {"experts": 3}, "64 for each expert"),
        ("moe.by_pairs", {"fused": (half(2, 4), True, shared_expert())}, "logits must have shape"),
        ("moe.shared_expert", {"shared": shared_expert(width=40)}, "codes must have shape"),
        ("moe.shared_expert", {"shared": shared_expert(rows=16)}, "as wide as the shared down"),
        ("moe.grouped", {"gated": False}, "16 for each expert"),
        ("indexer.write", {"keys": (half(3, 6, 128), ints(1, 2), ints(2).long())}, "of 4 rows"),
        ("indexer.write", {"tokens": (ints(2), ints(2).long(), ints(3))}, "tables must have shape"),
        ("drafts.screen", screen(tokens=9), "tokens must be rows of the head"),
        ("drafts.screen", screen(parts=2), "scales must have shape"),
        ("drafts.screen", {"codes": ints(2, 32).byte()}, "codes must have shape"),
        ("sum2", {"a": half(4097, 8)}, "at most 4096 units"),
        ("sum2", {"out": half(2, 8)}, "out must have shape"),
    ],
)
def test_refusal(entry_point, changes, message):
    arguments = devices.marshal(tuple((VALID[entry_point] | changes).values()))
    with pytest.raises(ValueError, match=message):
        attrgetter(entry_point)(native.bindings())(*arguments, 0)


def test_python_names_every_format_of_the_table():
    assert tuple(native.bindings().formats) == table.FORMATS
