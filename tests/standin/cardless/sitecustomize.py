"""With this folder on PYTHONPATH, vLLM 0.35 takes a V100's code paths on a machine with no GPU.

Tensors stay on the CPU, where our operators run their references. Each Triton kernel is compiled
for sm_70 and then interpreted. There are no graphs.
"""

from inference_patches.hosts import vllm as plugin

choose = plugin.platform_class
plugin.platform_class = lambda: choose() and "cardless_platform.CardlessPlatform"
