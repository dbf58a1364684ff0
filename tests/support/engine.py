"""vLLM's real scheduler and caches, over digest_worker.py. Import it under the `host` fixture."""

import collections
import random
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CacheConfig, DeviceConfig, SchedulerConfig, VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

from tests.support.digest_worker import END, STATE_GROUPS, Job, Worker

_BLOCK_BYTES = 1 << 20


def _config(rig):
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=rig.block),
        scheduler_config=SchedulerConfig(
            max_model_len=rig.context,
            is_encoder_decoder=False,
            max_num_batched_tokens=rig.chunk,
            max_num_seqs=8,
            async_scheduling=rig.is_async,
        ),
    )
    config.cache_config.block_size, config.cache_config.num_gpu_blocks = rig.block, rig.blocks
    config.cache_config.kv_offloading_size = rig.host_blocks * _BLOCK_BYTES / 2**30
    config._post_init_kv_transfer_config()
    config.num_hash_lookahead_tokens = min(rig.drafts, 1)
    absent = ("uses_mrope", "is_encoder_decoder", "is_diffusion", "supports_multimodal_inputs")
    config.model_config = mock.Mock(
        max_model_len=rig.context,
        multimodal_config=None,
        return_sampling_mask=False,
        **dict.fromkeys(absent, False),
    )
    return config


def _caches(rig):
    keys = caches.AttentionSpec(
        block_size=rig.block, num_kv_heads=1, head_size=1, dtype=torch.float16
    )
    state = caches.MambaSpec(block_size=rig.block, shapes=((1,),), dtypes=(torch.float32,))
    slots = rig.drafts * rig.has_draft_slots
    gdn = MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=slots)
    layers = [gdn] * STATE_GROUPS + [FullAttentionManager.layer_config(keys)]
    groups = [caches.KVCacheGroup.from_layers({str(n): each}) for n, each in enumerate(layers)]
    tensor = caches.KVCacheTensor(rig.blocks * _BLOCK_BYTES, ["0"], 0, _BLOCK_BYTES)
    return caches.KVCacheConfig(rig.blocks, [tensor], groups, prefix_cache_retention_interval=0)


class Engine:
    def __init__(self, rig, seed=0):
        kv_cache_utils.init_none_hash(sha256)
        config, self.rig = _config(rig), rig
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=_caches(rig),
            structured_output_manager=SimpleNamespace(accept_tokens=lambda *_: True),
            block_size=rig.block,
            hash_block_size=rig.block,
        )
        self.scheduler.graphed_tokens = rig.graphed
        self.scheduler.num_spec_tokens = self.scheduler.num_lookahead_tokens = rig.drafts
        config.speculative_config = SimpleNamespace(method="mtp", max_num_new_slots_for_drafting=0)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            rig.block, sha256, config.num_hash_lookahead_tokens
        )
        self.jobs, self.steps, self._in_flight = {}, [], collections.deque()
        self.worker = Worker(rig, self.jobs, random.Random(seed))

    def submit(self, prompt, reply, **traits):
        """A reply that does not close with END runs into its limit."""
        job = Job(str(len(self.jobs)), prompt, reply, **traits)
        self.jobs[job.name] = job
        limit = self.rig.context - len(prompt) if reply[-1] == END else len(reply)
        sampling = SamplingParams(max_tokens=limit, stop_token_ids=[END])
        self.scheduler.add_request(
            Request(
                job.name, prompt, sampling, None, cache_salt=job.salt, block_hasher=self._hasher
            )
        )
        return job

    def abort(self, job):
        self.scheduler.finish_requests(job.name, RequestStatus.FINISHED_ABORTED)
        job.is_done = True

    def _run(self, step):
        sampled = self.worker.run(step)
        nans = {name: 1 for name, tokens in sampled.items() if tokens and self.jobs[name].overflows}
        output = ModelRunnerOutput(list(sampled), list(sampled.values()), num_nans_in_logits=nans)
        if self.rig.host_blocks:
            stored, loaded = self.worker.transfer(step.kv_connector_metadata)
            output.kv_connector_output = KVConnectorOutput(
                finished_recving=loaded,
                kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored),
            )
        return output

    def step(self):
        step = self.scheduler.schedule()
        self.steps.append(step.num_scheduled_tokens)
        self._in_flight.append((step, self._run(step)))
        if len(self._in_flight) <= self.rig.is_async:
            return
        for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            for output in outputs.outputs:
                job = self.jobs[output.request_id]
                job.received += output.new_token_ids
                job.is_done = output.finished
        for request in self.scheduler.running * (not self.rig.is_async):
            request.spec_token_ids = [1] * self.rig.drafts * (not request.is_prefill_chunk)

    def finish(self):
        idle = 0
        while self.scheduler.has_requests() or any(
            s.num_scheduled_tokens for s, _ in self._in_flight
        ):
            self.step()
            idle = 0 if self.steps[-1] else idle + 1
            assert idle < 200, "the scheduler is stuck"

    def turn(self, prompt, reply, **traits):
        """Returns how many tokens came from the cache."""
        job = self.submit(prompt, reply, **traits)
        self.finish()
        assert job.overflows or job.received == reply
        return job.cached

    def held_blocks(self):
        pools = [self.scheduler.kv_cache_manager.block_pool]
        if self.rig.host_blocks:
            pools.append(self.scheduler.connector.scheduler_manager.cpu_block_pool)
        return sum(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks() for pool in pools)
