"""The real SGLang wheels, in the environments that scripts/test makes for them."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FLAG = "SGLANG_DSV4_QUERY_RMS_FIXED_TREE"
ON = {FLAG: "1"}
IN_PLACE = "the query RMS takes the fixed tree"
LOAD = "from sglang.srt.plugins import load_plugins; load_plugins(); print('STARTED')"
ASSERT = "from inference_patches.hosts.sglang import assert_route; assert_route()"
OTHER_HOOK = """
    from inference_patches.hosts.sglang import register, target
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    name = target.stock().__module__ + ".fused_q_norm_rope"
"""


@pytest.fixture(params=["1.0.1", pytest.param("0.5.16", marks=pytest.mark.full)])
def sglang(request, tmp_path):
    if request.param == "1.0.1" and sys.version_info < (3, 11):
        pytest.skip("SGLang 1.0.1 needs Python 3.11")
    python = Path(sys.prefix, f"sglang-{request.param}", "bin", "python")
    assert python.exists(), "scripts/test makes this environment"

    def run(flags, *arguments):
        return subprocess.run(
            [python, *arguments],
            env=os.environ | {"SGLANG_CACHE_DIR": str(tmp_path)} | flags,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return run


def outcome(result):
    assert result.returncode == 0, result.stdout
    return json.loads(re.search("OUTCOME (.*)", result.stdout)[1])


@pytest.mark.parametrize(
    "how",
    [[], pytest.param(["spawn"], marks=pytest.mark.full)],
    ids=["plugins first", "spawned, model first"],
)
def test_the_models_own_query_path_reaches_the_route(sglang, how):
    result = sglang(ON, "-m", "tests.support.sglang_worker", *how)
    assert outcome(result)["equal"] == [True, True] and result.stdout.count(IN_PLACE) == 1


def test_with_the_flag_off_sglang_is_untouched_and_a_misspelt_flag_is_named(sglang):
    result = sglang({FLAG: "0", FLAG[:-1]: "1"}, "-m", "tests.support.sglang_worker")
    assert not outcome(result)["hooked"] and not outcome(result)["ours_imported"]
    assert f"The nearest is {FLAG}" in result.stdout and IN_PLACE not in result.stdout


BREAKAGES = {
    "neither on nor off": "import os; os.environ['SGLANG_DSV4_QUERY_RMS_FIXED_TREE'] = '2'",
    "Reinstall": "import sys; sys.modules['inference_patches_native.bindings'] = None",
    "on ROCm": "from sglang.srt import utils; utils.is_hip = lambda: True",
    "on NPU": "from sglang.srt import utils; utils.is_npu = lambda: True",
    "Install one of those": """
    import sys
    from inference_patches.hosts.sglang import target
    del sys.modules[target.stock().__module__.rpartition(".")[0]].fused_q_norm_rope
    """,
    # SGLang logs that it could not apply the hooks of this target, and goes on.
    "is not hooked": OTHER_HOOK + "    HookRegistry._apply_target = None",
    "Another plugin takes": OTHER_HOOK
    + "    register(); HookRegistry.register(name, lambda *args: None, HookType.AROUND)",
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_a_requested_route_that_is_not_in_place_stops_the_start(sglang, message):
    result = sglang(ON, "-c", textwrap.dedent(BREAKAGES[message]) + "\n" + LOAD)
    assert result.returncode == 1 and "STARTED" not in result.stdout
    assert message in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "before", "message"),
    [
        ({}, "", f"{FLAG} is not on in this process"),
        (ON | {"SGLANG_PLUGINS": "other"}, "", "Add inference_patches to"),
        ({}, f"{LOAD}; import os; os.environ['{FLAG}'] = '1'; ", "set the flag before"),
    ],
)
def test_the_assertion_raises_in_a_worker_that_would_run_stock(sglang, flags, before, message):
    last_line = sglang(flags, "-c", before + ASSERT).stdout.splitlines()[-1]
    assert "SetupError" in last_line and message in last_line


def test_the_assertion_loads_the_plugin(sglang):
    result = sglang(ON | {"SGLANG_PLUGINS": "other, inference_patches"}, "-c", ASSERT)
    assert result.returncode == 0 and IN_PLACE in result.stdout, result.stdout
