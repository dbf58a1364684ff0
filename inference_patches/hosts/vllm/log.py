"""Our logger, under vLLM's handler and level."""

import logging

logger = logging.getLogger("vllm.inference_patches")
