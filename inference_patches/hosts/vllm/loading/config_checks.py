"""Checks a checkpoint before vLLM reads it, and corrects what vLLM concludes from its config.

The patches go once a plugin may see vLLM's arguments, and decide the scheme and the cache's type.
"""

import contextlib
import dataclasses
from typing import Any

from vllm.config import VllmConfig
from vllm.engine import arg_utils
from vllm.platforms import current_platform
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from inference_patches import envs
from inference_patches.checkpoints import audit, drafter, files, hub, selection
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.shards import Header
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.loading import quantization
from inference_patches.hosts.vllm.log import logger
from inference_patches.plan import refusals


def check_before_loading() -> None:
    """The checks of `doctor`. vLLM's own refusals name no cure, and some come minutes later."""

    @patching.wrap(type(current_platform), "verify_quantization")
    def taking_only_ours(_: Any, platform: Any, method: str) -> None:
        refusals.check_quantization(method, method in quantization.CONFIGS, envs.feature_flags())

    @patching.wrap(arg_utils.EngineArgs, "create_engine_config")
    def checking(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = selection.of_options(arguments.model, vars(arguments))
        speculation = selection.speculation_of(vars(arguments))
        refusals.check_options(vars(arguments))
        try:
            if not files.is_readable(arguments.model):
                raise hub.NotOnHub("Only vLLM can open it.")
            checkpoint = files.read(arguments.model, arguments.revision, chosen)
            if checkpoint.is_saved_without_vision:
                arguments.language_model_only = True
                chosen = dataclasses.replace(chosen, vision=False)
            audit.check(checkpoint, chosen, logger.warning)
            if dflash2 := drafter.read(speculation, chosen):
                drafter.check(speculation["model"], dflash2, checkpoint)
        except hub.NotOnHub as error:  # vLLM knows more sources
            logger.warning("The checkpoint was not checked. %s", error)
        return create(arguments, *args, **kwargs)


def _keep_auto_cache_in_fp16() -> None:
    """Seeing ModelOpt's KV scheme, vLLM turns `auto` into FP8."""
    patching.replace(arg_utils, "resolve_kv_cache_dtype_string", lambda given, _: given, __name__)


def _accept_more_of_modelopt() -> None:
    @patching.wrap(ModelArchConfigConvertorBase, "_normalize_quantization_config")
    def knowing_more(normalize: Any, convertor: Any, config: Any) -> Any:
        declared = getattr(config, "quantization_config", None) or {}
        settings = declared.get("quantization") or declared
        # The same formats under names that vLLM knows. The tensors tell them apart.
        alike = {"W4A16_NVFP4": "NVFP4", "FP8_BLOCK_SCALES": "FP8"}
        alike |= {"FP8_PB_WO": "FP8", "FP8_PER_CHANNEL_PER_TOKEN": "FP8"}
        # vLLM raises at an algorithm that hf_quant_config.json names, unless it is FP8 or NVFP4.
        if "quant_algo" in settings:
            settings["quant_algo"] = alike.get(settings["quant_algo"], settings["quant_algo"])
            declared.update(quant_method="modelopt", producer={})
        return normalize(convertor, config)


def _headers(model_config: Any, load_config: Any) -> dict[str, Header]:
    if load_config.load_format in selection.SAFETENSORS_LOADERS:
        with contextlib.suppress(hub.NotOnHub):  # of which the check has warned
            # And whatever else is whole.
            text_model = selection.Selection(vision=False, download_dir=load_config.download_dir)
            return files.read(model_config.model, model_config.revision, text_model).headers
    return {}


def _give_the_config_its_tensors() -> None:
    @patching.wrap(VllmConfig, "_get_quantization_config")
    def with_headers(get_config: Any, model_config: Any, load_config: Any) -> Any:
        config = get_config(model_config, load_config)
        if layout := getattr(config, "layout", None):
            layers = getattr(model_config.hf_text_config, "num_hidden_layers", 0)
            config.layout = Layout(layout.declaration, _headers(model_config, load_config), layers)
        return config


def install() -> None:
    _keep_auto_cache_in_fp16()
    _accept_more_of_modelopt()
    _give_the_config_its_tensors()
