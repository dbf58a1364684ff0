"""How to run vLLM 0.35.0 from its own environment, with no GPU."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import served

PYTHON = Path(sys.prefix, "vllm-0.35.0", "bin", "python")
CARDLESS = served.NO_GPU | {
    "PYTHONPATH": os.pathsep.join(str(served.STANDIN / name) for name in ("cardless", "probe")),
    "VLLM_SM70_ANY_DEVICE": "1",
    "VLLM_DISABLE_PYNCCL": "1",
    "OMP_NUM_THREADS": "1",
}
ARGUMENTS = [
    *("--enforce-eager", "--language-model-only", "--max-model-len=512", "--max-num-seqs=4"),
    *("--max-num-batched-tokens=64", "--kv-cache-memory-bytes=100000000"),
]
SERVE = [*served.COMMAND, "serve", "--vllm=0.35.0"]
NEEDED = pytest.mark.skipif(sys.version_info < (3, 11), reason="vLLM 0.35.0 needs Python 3.11")
