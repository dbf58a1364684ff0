"""The start's own trial of NCCL, which no single card can make fail."""

import subprocess
import sys

import pytest

HANG = """
import time
from inference_patches.hosts.vllm.platform import collectives
collectives.MEETING_SECONDS = 0.1
with collectives.meeting():
    time.sleep(600)
"""


def test_an_error_of_nccl_gets_a_cure(host):
    from inference_patches.errors import SetupError
    from inference_patches.hosts.vllm.platform import collectives

    with pytest.raises(SetupError, match=r"unhandled.*NCCL_P2P_DISABLE"), collectives.meeting():
        raise RuntimeError("NCCL error: unhandled system error")


@pytest.mark.full
def test_ranks_that_never_meet_end_with_a_cure():
    result = subprocess.run([sys.executable, "-c", HANG], capture_output=True, timeout=300)
    assert result.returncode == 1 and b"NCCL_P2P_DISABLE" in result.stdout + result.stderr
