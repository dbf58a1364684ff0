"""vLLM's MTP and DFlash2 speculators, with the target's sampling noise and a lookup behind them."""

import copy
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.v1.worker.gpu import warmup
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorBatchDescriptor
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from inference_patches.formats.packed import PackedWeight
from inference_patches.formats.screen import Screen
from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import linear
from inference_patches.hosts.vllm.speculation import options, verification
from inference_patches.ops import drafts
from inference_patches.plan import depth, speculation


class Drafter(DraftModelSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self.request_states, self.adaptive = req_states, options.adaptive_drafter(vllm_config)
        config = vllm_config.speculative_config
        if self.adaptive and self.adaptive.block:  # for which vLLM's class is to size its buffers
            vllm_config = copy.copy(vllm_config)
            own = vllm_config.speculative_config = copy.copy(config)
            own.num_speculative_tokens, own.speculator_options = self.adaptive.block, None
        super().__init__(vllm_config, device)
        # Loading the draft resolves the graphs' sizes again, and they must come out the same.
        self.vllm_config.speculative_config = self.speculative_config = config
        self.shares_noise = verification.is_by_equality(vllm_config) and not self.use_fp64_gumbel
        self.limits = [  # top-k and top-p of each request
            torch.ones(self.max_num_reqs, dtype=dtype, device=device)
            for dtype in (torch.int32, torch.float32)
        ]

    def _sampling(self, requests: torch.Tensor, positions: torch.Tensor) -> drafts.Sampling:
        return drafts.Sampling(requests, positions, self.temperature, self.seeds, *self.limits)

    def propose(
        self, input_batch: Any, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> Any:
        width = known = num_speculative_tokens
        if self.adaptive:
            known = self.adaptive.drafts(depth.DEEPEST if width is None else width)
        proposed = super().propose(input_batch, *args, num_speculative_tokens=known, **kwargs)
        if not (self.adaptive and width is not None and known is not None):
            return proposed
        states = self.request_states
        if missing := states.num_speculative_steps - proposed.shape[1]:
            proposed = torch.nn.functional.pad(proposed, (0, missing))
        if width > known:
            texts = states.all_token_ids.gpu, states.total_len.gpu, input_batch.idx_mapping
            drafts.look_up(proposed, known, drafts.Texts(*texts))
        return proposed


class Mtp(Drafter, MTPSpeculator):
    screened: tuple[PackedWeight, Screen] | None = None

    def load_draft_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().load_draft_model(*args, **kwargs)
        head, dtype = model.lm_head, self.vllm_config.model_config.head_dtype
        fits = not drafts.refusal(dtype, head.num_embeddings_per_partition)
        self.takes_candidates = fits and self.shares_noise and self.use_local_argmax_reduction
        end = min(head.shard_indices.org_vocab_end_index, model.logits_processor.org_vocab_size)
        tokens = end - head.shard_indices.org_vocab_start_index
        is_asked = speculation.smaller_head(vars(self.speculative_config)) == speculation.SCREEN
        if is_asked and self.takes_candidates and tokens > 0:
            self.screened = (weight := linear.weight_of(head)), drafts.screen_of(weight, tokens)
        return model

    def _candidates(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.screened and drafts.is_worth_screening(len(hidden_states), self.screened[0]):
            return drafts.screened_candidates(hidden_states, *self.screened)
        head, processor = self.model.lm_head, self.model.logits_processor
        logits = processor._apply_head(head, hidden_states, None)
        processor._mask_outside_vocab(logits, head)
        return drafts.candidates(logits)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if (asked := new_req_data.sampling_params) and asked.temperature:
            top_k, top_p = self.limits
            top_k[req_index].fill_(asked.top_k if 0 < asked.top_k < drafts.CANDIDATES else 1 << 30)
            top_p[req_index].fill_(asked.top_p)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """A graph holds all the passes behind the first, so each count of them needs its own."""
        super().init_cudagraph_manager(cudagraph_mode)
        if not (self.adaptive and self.supports_decode_metadata_update):
            return
        for batches in self.decode_cudagraph_manager._capture_descs.values():
            sizes, wanted = sorted(batch.num_reqs for batch in batches), {}
            for width in depth.WIDTHS:
                most = depth.most_clients(width, self.max_num_reqs)
                padded = next((size for size in sizes if size >= most), most)
                wanted[self.adaptive.drafts(width)] = padded
            batches[:] = [
                SpeculatorBatchDescriptor(**vars(batch), num_speculative_tokens=passes)
                for batch in batches
                for passes, most in wanted.items()
                if passes > 1 and batch.num_reqs <= most
            ]

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        positions: torch.Tensor,
        requests: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.takes_candidates:
            return super().sample_draft(hidden_states, positions, requests, *args, **kwargs)
        head, candidates = self.model.lm_head, self._candidates(hidden_states)
        if head.tp_size > 1:
            candidates = tensor_model_parallel_all_gather(candidates)
        width = head.num_embeddings_per_partition
        return drafts.choose(candidates, width, self._sampling(requests, positions))


class DFlash2(Drafter, DFlash2Speculator):
    def _num_graph_context_tokens(self, num_reqs: int) -> Any:
        """Of the last step, which the graph stores. Any more would be stored eagerly."""
        rows = super()._num_graph_context_tokens(num_reqs)
        if self.adaptive and num_reqs <= depth.most_clients(depth.WIDEST, self.max_num_reqs):
            return max(rows, min(num_reqs * (1 + depth.WIDEST), self.max_num_tokens))
        return rows

    def _prepare_candidates(self, model_output: torch.Tensor, num_reqs: int) -> Any:
        """Scores are [request, draft, the candidate before, candidate]."""
        tokens, scores = super()._prepare_candidates(model_output, num_reqs)
        if not self.shares_noise:
            return tokens, scores
        rows = tokens.flatten(0, 1).long()
        requests, positions = self.sample_idx_mapping[: len(rows)], self.sample_pos[: len(rows)] - 1
        noise = drafts.noise(rows, self._sampling(requests, positions))
        return tokens, scores + noise.view_as(tokens)[:, :, None]


def _warm_up_within_the_plan(cap: Any, runner: Any, requests: int, tokens_each: int) -> Any:
    """vLLM would give all its sequences the most drafts, whose logits no real step has."""
    if options.adaptive_drafter(runner.vllm_config):
        requests = min(requests, depth.most_clients(depth.WIDEST, runner.max_num_reqs))
    return cap(runner, requests, tokens_each)


def _uncounted(count: Any, runner: Any, batch: Any) -> Any:
    """Ours fill every slot, which the scheduler takes for granted if it gets no counts."""
    is_full = isinstance(runner.speculator, Drafter) and runner.adaptive_verification is None
    return (None, None) if is_full else count(runner, batch)


def install() -> None:
    """Until vLLM asks a speculator for its widest batch, and whether it may leave a slot empty."""
    patching.wrap(warmup, "_cap_num_warmup_reqs")(_warm_up_within_the_plan)
    patching.wrap(GPUModelRunner, "_get_num_drafted_and_verified")(_uncounted)
