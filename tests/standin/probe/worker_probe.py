"""A vLLM worker extension, through which a test looks into each rank of its server."""

import gc

import psutil
import torch

from inference_patches.suites.baselines.scripted_worker import Scripted


class Probe(Scripted):
    def probe_memory(self):
        return {
            "allocated": torch.cuda.memory_allocated(),
            "reserved": torch.cuda.memory_reserved(),
            "resident": psutil.Process().memory_info().rss,
        }

    def probe_graphs(self):
        """The kind of graph that a decode step gets, for each size of batch."""
        runner, batches = self.model_runner, range(1, self.scheduler_config.max_num_seqs + 1)
        if first := getattr(runner, "cudagraph_dispatcher", None):
            return [
                first.dispatch(n * first.uniform_decode_query_len, True)[0].name for n in batches
            ]
        widest = self.vllm_config.get_decode_cudagraph_query_lens(runner.decode_query_len)
        return [
            runner.cudagraph_manager.dispatch(n, n * each, each, 0, each).cg_mode.name
            for each, most in widest.items()
            for n in range(1, most + 1)
        ]

    def probe_prefill_graphs(self):
        """The size of the graph that one request's prefill gets, by its tokens, or 0."""
        found = (self.model_runner.cudagraph_manager.dispatch(1, n, None, 0) for n in range(1, 200))
        return [0, *(each.num_tokens * (each.cg_mode.name == "FULL") for each in found)]

    def probe_record_drafts(self):
        speculator, self.recorded = self.model_runner.speculator, []
        propose = speculator.propose

        def recording(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            anchor = int(speculator.input_buffers.positions[0])
            scores = speculator.candidate_sampler.scores[0].amax(dim=1)
            if kwargs["num_speculative_tokens"]:  # a request's last step drafts nothing
                self.recorded.append((anchor, drafts[0].tolist(), scores.tolist()))
            return drafts

        speculator.propose = recording

    def probe_drafts(self):
        """Of a DFlash2 with one request: each block's position, its drafts, and their scores."""
        return self.recorded

    def probe_leave_cached_states_stale(self):
        """Where accepted drafts cross a block's end, vLLM must copy out the state at that end."""
        context = type(self.model_runner.model_state._mamba_ctx)
        context.run_fused_postprocess_align = lambda *args, **kwargs: None

    def probe_never_replay(self):
        self.model_runner.model_state.gdn_states = None

    def probe_borrowings(self):
        target, draft = self.model_runner.model.language_model, self.model_runner.speculator.model
        gc.unfreeze()
        gc.collect()
        return {
            "heads in memory": sum(type(held) is type(target.lm_head) for held in gc.get_objects()),
            "shares the embedding": draft.model.embed_tokens is target.model.embed_tokens,
            "screened tokens": self.model_runner.speculator.screened[1].tokens,
        }

    def probe_leave_tails_stale(self):
        """A state's copy goes to recycled blocks, which then keep an earlier one."""
        update = self.model_runner.update_requests

        def without_copies(scheduled):
            if not scheduled.scheduled_new_reqs:
                scheduled.kv_cache_block_copies = None
            update(scheduled)

        self.model_runner.update_requests = without_copies

    def probe_swap_loaded_states(self):
        """Two groups of GDN layers get each other's from host memory."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group
        from vllm.v1.core.kv_cache_utils import is_mamba_group

        worker = get_kv_transfer_group().worker_handler
        bind, groups = worker.bind_connector_metadata, worker.kv_cache_config.kv_cache_groups
        states = slice(2) if is_mamba_group(groups[0]) else slice(-2, None)

        def swapping(step):
            step.load_cpu_blocks[states] = step.load_cpu_blocks[states][::-1]
            bind(step)

        worker.bind_connector_metadata = swapping
