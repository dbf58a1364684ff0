import pytest

from inference_patches.runtime import native


@pytest.mark.parametrize(
    ("operator", "capability", "build"),
    [
        ("linear", (7, 0), "sm_70.cubin"),
        ("linear", (7, 2), "sm_70.cubin"),
        ("linear", (7, 5), "sm_75.cubin"),
        ("gdn_projection", (8, 6), "compute_75.ptx"),
        ("moe", (12, 0), "compute_75.ptx"),
        ("rotary", (7, 5), "sm_70.cubin"),
        ("rotary", (9, 0), "compute_70.ptx"),
        ("dsv4_rms", (8, 9), "sm_80.cubin"),
        ("dsv4_rms", (11, 0), "compute_70.ptx"),
    ],
)
def test_a_card_gets_the_build_with_its_own_instruction(operator, capability, build):
    assert native.build(operator, capability).name == f"{operator}.{build}"


@pytest.mark.parametrize("operator", ["linear", "gdn_projection", "moe", "attention"])
def test_each_build_has_one_tensor_core_instruction(operator):
    own, voltas = (native.build(operator, (9, 0), keeps).read_text() for keeps in (False, True))
    assert "m16n8k8" in own and "m8n8k4" not in own
    assert "m8n8k4" in voltas and "m16n8k8" not in voltas
