"""Reads the weights back out of a loaded model."""

import torch

from tests.oracles import model as oracles
from tests.support.checkpoints import LAYERS


def read_back(layer, columns):
    """The matrix that the layer multiplies by."""
    return layer.quant_method.apply(layer, torch.eye(columns, dtype=torch.half)).T.float()


def held_bytes(module):
    return sum(parameter.untyped_storage().nbytes() for parameter in module.parameters())


def assert_experts_add_up(load, folder, ranks, format):
    """The ranks' shares of one block, which they must not sum themselves, to transformers'."""
    x, shares = torch.randn(9, 256).half(), []
    for rank in range(ranks):
        loaded = load(folder, ranks, rank)
        assert f"experts: 4 {format}" in loaded.report
        shares.append(loaded.model.language_model.model.layers[1].mlp(x).float())
    exact = oracles.load(folder).model.language_model.layers[1].mlp(x.float()[None])[0]
    assert (sum(shares) - exact).norm() <= 0.01 * exact.norm()


def assert_rank_holds_its_slices(model, folder, ranks, rank):
    state = oracles.dequantized_state(folder)
    layers = model.language_model.model.layers

    def stored(name):
        return state[f"{LAYERS}.{name}.weight"]

    def rows(*matrices, among=ranks):
        return torch.cat([matrix.chunk(among)[rank * among // ranks] for matrix in matrices])

    def columns(name):
        return stored(name).chunk(ranks, dim=1)[rank]

    gdn, attention = layers[0].linear_attn, layers[3].self_attn
    qkv = stored("0.linear_attn.in_proj_qkv").split([512, 512, 1024])
    k_and_v = rows(*(stored(f"3.self_attn.{n}_proj") for n in "kv"), among=min(ranks, 2))
    head = torch.nn.functional.pad(state["lm_head.weight"], (0, 0, 0, 24))
    expected = {
        gdn.in_proj_qkvz: rows(*qkv, stored("0.linear_attn.in_proj_z")),
        gdn.in_proj_ba: rows(*(stored(f"0.linear_attn.in_proj_{n}") for n in "ba")),
        gdn.out_proj: columns("0.linear_attn.out_proj"),
        attention.qkv_proj: torch.cat((rows(stored("3.self_attn.q_proj")), k_and_v)),
        attention.o_proj: columns("3.self_attn.o_proj"),
        model.language_model.lm_head: rows(head),
    }
    for index in (0, 3):
        mlp = layers[index].mlp
        expected[mlp.gate_up_proj] = rows(
            *(stored(f"{index}.mlp.{n}_proj") for n in ("gate", "up"))
        )
        expected[mlp.down_proj] = columns(f"{index}.mlp.down_proj")
    for layer, matrix in expected.items():
        torch.testing.assert_close(read_back(layer, matrix.shape[1]), matrix, rtol=6e-4, atol=1e-7)
