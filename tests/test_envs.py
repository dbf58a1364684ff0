import re
import subprocess
import sys
from pathlib import Path

import pytest

from inference_patches import envs
from inference_patches.errors import SetupError

ROOT = Path(__file__).parents[1]


def test_all_are_off_by_default():
    assert not any(flag.is_on() for flag in envs.FLAGS) and not envs.feature_flags()


@pytest.mark.parametrize(
    ("typed", "on"),
    [(typed, True) for typed in ("1", "true", "on", "YES", " 1", "1\r", '"1"')]
    + [(typed, False) for typed in ("0", "False", "off", "", "0\r")],
)
def test_values_have_their_plain_meaning(monkeypatch, typed, on):
    monkeypatch.setenv("VLLM_SM70_QUANT_LINEAR", typed)
    assert envs.feature_flags().linear is on


@pytest.mark.parametrize("typed", ["2", "-1", "enable"])
def test_another_value_is_an_error_that_names_the_flag(monkeypatch, typed):
    monkeypatch.setenv("VLLM_SM70_QUANT_LINEAR", typed)
    with pytest.raises(SetupError, match=f"VLLM_SM70_QUANT_LINEAR='{typed}'"):
        envs.feature_flags()


def test_the_projection_needs_the_norm_and_implies_the_linears(monkeypatch):
    monkeypatch.setenv("VLLM_SM70_GDN_QPN8_BA_SPLIT", "1")
    with pytest.raises(SetupError, match=r"BA_SPLIT=1 needs VLLM_SM70_GDN_RMSNORM_ONEPASS=1"):
        envs.feature_flags()
    monkeypatch.setenv("VLLM_SM70_GDN_RMSNORM_ONEPASS", "1")
    assert envs.feature_flags() == envs.FeatureFlags(True, True, True)


@pytest.mark.parametrize(
    ("stray", "nearest"),
    [
        ("VLLM_SM70_QUANT_LINEARS", "VLLM_SM70_QUANT_LINEAR"),
        ("VLLM_SM7O_ANY_DEVICE", "VLLM_SM70_ANY_DEVICE"),
        ("vllm_sm70_any_device", "VLLM_SM70_ANY_DEVICE"),
        ("VLLM_SM70_GDN_QPN8", "VLLM_SM70_GDN_QPN8_BA_SPLIT"),
    ],
)
def test_a_stray_flag_gets_the_nearest_real_name(monkeypatch, stray, nearest):
    monkeypatch.setenv("VLLM_SM70_QUANT_LINEAR", "1")
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cuda")
    monkeypatch.setenv(stray, "1")
    (warning,) = envs.stray_flag_warnings()
    assert warning.startswith(stray) and warning.endswith(f"{nearest}.")


def test_the_script_and_the_reference_list_every_flag():
    printed = subprocess.check_output([sys.executable, "envs.py"], cwd=ROOT, text=True)
    for text in (printed, (ROOT / "docs/flags.md").read_text()):
        assert set(re.findall(r"(?:VLLM_SM70|SGLANG_DSV4)_\w+", text)) == {
            flag.name for flag in envs.FLAGS
        }
