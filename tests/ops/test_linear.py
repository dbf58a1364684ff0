import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference_patches.formats import schemes
from inference_patches.formats.quantize import pack
from inference_patches.ops import linear
from inference_patches.runtime import devices, workspace
from tests.oracles.weights import INTEGER_FORMATS, Integers, dense, limit, random_stored, roundings
from tests.support.tensors import (
    ON_GPUS,
    ON_KERNELS,
    activations,
    poisoned,
    same_bits,
    sized,
    slow_to_emulate,
)

FORMATS = ["fp8", "fp8_block", "nvfp4", "fp16", "int4 g32 zeros", "int4 g128", "int8 g64"]
# Round every dispatch threshold and tile edge.
TOKENS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 32, 33, 64, 65, 192, 193]


def run(x, weight):
    out, guards_intact = poisoned(len(x), weight.rows, x.device)
    workspace.get(x.device)[: 1 << 21].fill_(torch.nan)
    linear.linear_into(out, x, weight)
    assert guards_intact()
    return out


@pytest.mark.parametrize("rank", range(4))
@slow_to_emulate(lambda rank: rank > 1)
def test_a_share_of_block_fp8_that_cuts_its_blocks(device, rank):
    whole, own = random_stored("fp8_block", 200, 640, device), slice(160 * rank, 160 * (rank + 1))
    scheme = schemes.OFFICIAL_FP8_BLOCK.cut_at(160)
    scales = scheme.spread("weight_scale_inv", whole["weight_scale_inv"], 200, 640).chunk(4, dim=1)
    weight = scheme.pack(
        {"weight": whole["weight"][:, own].clone(), "weight_scale_inv": scales[rank]}
    )
    for tokens in TOKENS:
        x = activations(tokens, 160, device)
        assert roundings(run(x, weight), x.cpu().double() @ dense(whole)[:, own].T) <= limit(tokens)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (24, 5120),
        (4096, 48),
        (4120, 48),
        (4128, 48),
        (131, 16),
        (70, 4352),
        (37, 5136),
        (33, 17408),
    ],
)
@slow_to_emulate(lambda rows: rows in (4096, 4128))
def test_agrees_with_fp64(device, format, rows, columns):
    stored = random_stored(format, rows, columns, device)
    weight, exact = pack(stored), dense(stored)
    for tokens in sized(device, TOKENS, [1, 7, 9, 33, 193]):
        x = activations(tokens, columns, device)
        assert roundings(run(x, weight), x.cpu().double() @ exact.T) <= limit(tokens)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize("columns", [128, 704])
def test_integers_of_each_kind_agree_with_fp64(device, format, columns):
    stored = random_stored(format, 70, columns, device)
    weight, exact = pack(stored), dense(stored)
    for tokens in sized(device, TOKENS, [1, 7, 9, 33, 193]):
        x = activations(tokens, columns, device)
        assert roundings(run(x, weight), x.cpu().double() @ exact.T) <= limit(tokens)


@ON_KERNELS
@pytest.mark.parametrize("format", FORMATS)
def test_one_token_when_blocks_take_several_row_groups(device, format):
    stored = random_stored(format, sized(device, 60001, 31001), 64, device)
    x = activations(1, 64, device)
    assert roundings(run(x, pack(stored)), x.cpu().double() @ dense(stored).T) <= 1.5


@ON_GPUS
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "int4 g128"])
@pytest.mark.parametrize(
    ("rows", "columns"), [(4120, 5120), (5120, 1536), (5122, 8704), (16390, 5120), (300001, 64)]
)
def test_layers_that_fill_the_card(device, format, rows, columns):
    stored = random_stored(format, rows, columns, device)
    weight, exact = pack(stored), dense(stored).to(device)
    for tokens in (1, 8, 16, 32, 100):
        x = activations(tokens, columns, device)
        assert roundings(run(x, weight), (x.double() @ exact.T).cpu()) <= 1.5


@given(data=st.data())
def test_an_admitted_call_never_raises(device, data):
    format = data.draw(st.sampled_from(FORMATS))
    rows, columns = data.draw(st.integers(1, 70)), data.draw(st.integers(1, 40))
    multiples = {"nvfp4": [16], "int4": [2, 8, 16]}.get(format.split()[0], [1, 8, 16])
    columns *= data.draw(st.sampled_from(multiples))
    leading = data.draw(st.lists(st.integers(0, 9), max_size=3))
    offset, step = data.draw(st.integers(0, 8)), data.draw(st.integers(1, 2))
    stored = random_stored(format, rows, columns, device)
    x = torch.randn(*leading, offset + step * columns, device=device).half()[..., offset::step]
    assert linear.refusal(x, pack(stored)) is None
    expected = x.cpu().double() @ dense(stored).T
    torch.testing.assert_close(
        linear.linear(x, pack(stored)).cpu().double(), expected, atol=2e-2, rtol=2e-3
    )


@pytest.mark.parametrize("tokens", TOKENS)
def test_large_sums_do_not_overflow(device, tokens):
    stored = {
        "weight_packed": torch.full((8, 2560), 0x77, dtype=torch.uint8, device=device),
        "weight_scale": torch.full((8, 320), 448.0, device=device).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([1e5], device=device),
    }
    out = run(torch.full((tokens, 5120), 8.0, dtype=torch.half, device=device), pack(stored))
    assert ((out - 5120 * 6 * 448 * 1e-5 * 8).abs() <= 1).all()


@pytest.mark.parametrize("tokens", [1, 4, 16, 80, 208])
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@slow_to_emulate(lambda format, tokens: format == "nvfp4" and tokens in (1, 80))
def test_every_code_and_scale_is_exact(device, format, tokens):
    finite = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8)
    # Rolled, so that each value passes through every position of the packed words.
    if format == "fp8":
        codes = torch.stack([finite.roll(shift) for shift in range(16)], dim=1)
        stored = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    else:
        codes = torch.stack([torch.arange(16).roll(shift) for shift in range(16)]).repeat(254, 1)
        stored = {
            "weight_packed": (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8),
            "weight_scale": finite.repeat_interleave(16)[:, None].view(torch.float8_e4m3fn),
            "weight_global_scale": torch.ones(1),
        }
    weight = pack({name: tensor.to(device) for name, tensor in stored.items()})
    one_hot = torch.eye(16, dtype=torch.half, device=device).repeat(13, 1)
    out = torch.cat([run(x, weight) for x in one_hot.split(tokens)])
    assert torch.equal(out.cpu().double(), dense(stored).T.repeat(13, 1))


@pytest.mark.parametrize("tokens", [1, 16, 208])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_integer_is_exact_in_every_place(device, bits, tokens):
    """Each code meets each place of a word, and each zero point each row of a row group."""
    rows = torch.arange(2**bits + 3)[:, None].repeat(4, 1)
    codes, zeros = (rows + torch.arange(16)) % 2**bits, (rows * 7 % 2**bits).byte()
    codes = (codes[:, 0::2] + 16 * codes[:, 1::2] if bits == 4 else codes).byte()
    scales = (-2.0) ** (rows % 9 - 8)
    stored = Integers(bits, *(t.to(device) for t in (codes, scales, zeros)), 16, None)
    one_hot = torch.eye(16, dtype=torch.half, device=device).repeat(max(1, tokens // 16), 1)
    out = torch.cat([run(x, pack(stored)) for x in one_hot.split(tokens)])
    assert torch.equal(out.cpu().double(), dense(stored).T.repeat(len(out) // 16, 1))


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("format", ["int4 g32 zeros", "int8 g32"])
@pytest.mark.parametrize(("size_of_x", "size_of_scales"), [(65504, 2**-30), (2**-21, 2**20)])
def test_integers_take_inputs_and_scales_at_the_ends_of_fp16(
    device, format, tokens, size_of_x, size_of_scales
):
    stored = random_stored(format, 64, 256, device)
    stored = stored._replace(scales=stored.scales.bfloat16() * size_of_scales * 256)
    x = (torch.rand(tokens, 256) * size_of_x).half().to(device)
    x[:, :16] = size_of_x
    assert roundings(run(x, pack(stored)), x.cpu().double() @ dense(stored).T) <= 1.5


@pytest.mark.parametrize("format", FORMATS)
def test_all_routes_agree_on_an_outlier_row(device, format):
    stored = random_stored(format, 256, 1024, device)
    outlier = torch.randn(1024).half()
    outlier[::200] = 30000
    exact = outlier.double() @ dense(stored).T
    for tokens in TOKENS:
        x = activations(tokens, 1024, device)
        x[-1] = outlier
        out = run(x, pack(stored))
        assert roundings(out[-1], exact) <= limit(tokens)
        assert (out[:-1].abs() < 50).all()


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_larger_than_the_workspace_takes_several_turns(device, format, monkeypatch):
    monkeypatch.setattr(workspace, "WORKSPACE_BYTES", 70 * 256 * 2)
    stored = random_stored(format, 203, 256, device)
    x = activations(193, 256, device)
    assert roundings(run(x, pack(stored)), x.cpu().double() @ dense(stored).T) <= 2.5
    assert workspace.get(device)[70 * 256 : 1 << 21].isnan().all()
    assert torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction


def test_experts_stacked_along_n_are_views(device):
    stored = random_stored("nvfp4", 3 * 40, 64, device)
    x = activations(1, 64, device)
    second = pack(stored).row_range(40, 80)
    assert roundings(run(x, second), x.cpu().double() @ dense(stored)[40:80].T) <= 1.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: (x.bfloat16(), w), "not float16"),
        (lambda x, w: (x[:, :30], w), "takes 32 inputs"),
    ],
)
def test_a_call_outside_the_contract_says_why(device, change, message):
    x, weight = change(activations(2, 32, device), pack(random_stored("nvfp4", 8, 32, device)))
    with pytest.raises(ValueError, match=message):
        linear.linear(x, weight)


@pytest.mark.parametrize(
    ("change", "of_python", "of_the_binding"),
    [
        (lambda w: w._replace(format="int3"), "not a packed format", "unknown weight format"),
        (lambda w: w._replace(codes=w.codes[:1]), "not uint8 of shapes", "codes must have shape"),
        (lambda w: w._replace(group_scales=None), "not uint8 of shapes", "must have group scales"),
        (
            lambda w: w._replace(row_scales=w.row_scales.half()),
            "not a float32 vector",
            "row scales must have dtype float32",
        ),
    ],
)
def test_a_weight_outside_the_contract_says_why(device, change, of_python, of_the_binding):
    x, weight = activations(2, 32, device), change(pack(random_stored("nvfp4", 8, 32, device)))
    with pytest.raises(ValueError, match=of_the_binding if x.is_cuda else of_python):
        linear.linear(x, weight)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_opcheck(device, format, tokens):
    arguments = (
        torch.randn(tokens, 64).half().to(device),
        *pack(random_stored(format, 10, 64, device)),
    )
    results = torch.library.opcheck(torch.ops.inference_patches.linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_compiled_for_prefill_it_still_decodes_with_the_decode_kernel(device, monkeypatch):
    weight = pack(random_stored("nvfp4", 64, 256, device))
    graphs = []

    def keep(graph, inputs):
        graphs.append((graph, inputs))
        return graph

    prompt = activations(512, 256, device).clone()
    torch.compiler.reset()
    torch._dynamo.mark_dynamic(prompt, 0)
    with torch.compiler.set_stance("default"):
        torch.compile(lambda x: linear.linear(x, weight), backend=keep, fullgraph=True)(prompt)
    ((graph, inputs),) = graphs

    # As vLLM does: the one traced graph, with no guards.
    token = activations(1, 256, device)
    monkeypatch.setattr(linear, "_prefill", lambda *args: pytest.fail("took the prefill route"))
    arguments = [token if i is prompt else i if torch.is_tensor(i) else 1 for i in inputs]
    assert same_bits(graph(*arguments)[0], linear.linear(token, weight))


@ON_KERNELS
def test_up_to_192_tokens_are_one_launch_on_the_packed_weight(device, monkeypatch):
    rows, columns = sized(device, (256, 512), (32, 64))
    weight = pack(random_stored("nvfp4", rows, columns, device))
    launches, launch = [], devices.launch
    monkeypatch.setattr(devices, "launch", lambda *args: (launches.append(args[0]), launch(*args)))
    for tokens in range(1, 193):
        linear.linear(activations(tokens, columns, device), weight)
    assert launches == ["linear"] * 192


@ON_KERNELS
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [7, 16, 100])
def test_a_token_has_the_same_bits_at_any_place_of_its_batch(device, format, tokens):
    weight = pack(random_stored(format, 100, 1040, device))
    x, order = activations(tokens, 1040, device), torch.randperm(tokens)
    assert same_bits(linear.linear(x[order], weight), linear.linear(x, weight)[order])


@ON_GPUS
@pytest.mark.parametrize("tokens", [1, 4, 70, 200])
def test_replays_in_a_cuda_graph(device, tokens):
    weight = pack(random_stored("fp8", 100, 512, device))
    x = activations(tokens, 512, device)
    assert devices.is_aligned(x)
    linear.linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = linear.linear(x, weight)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert same_bits(out, linear.linear(x, weight))
