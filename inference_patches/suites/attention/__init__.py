"""Paged attention and GDN prefill: the routes of VLLM_SM70_ATTENTION."""

from inference_patches.suites.attention.accuracy import verify
from inference_patches.suites.attention.speed import bench

__all__ = ["bench", "verify"]
