"""`inference-patches kernels`."""

from argparse import Namespace
from dataclasses import astuple

from tabulate import tabulate

from inference_patches.runtime import native


def run(options: Namespace) -> int:
    headers = ("sm_70 kernel", "registers", "stack bytes", "spill bytes")
    print(tabulate(map(astuple, native.kernels()), headers))
    print(f"\nKernel hash: {native.kernel_hash()}")
    return 0
