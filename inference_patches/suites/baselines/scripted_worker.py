"""For --worker-extension-cls: the worker's side of suites/support/scripts.py."""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from inference_patches.hosts.vllm import patching


class Scripted:
    model_runner: Any

    def follow_scripts(self) -> None:
        states = self.model_runner.req_states
        size = states.max_num_reqs, states.max_model_len + 2 * states.num_speculative_steps
        guesses = torch.zeros(size, dtype=torch.int64, device=states.device)  # by position

        @patching.wrap(GPUModelRunner, "add_requests")
        def with_scripts(add: Any, runner: Any, scheduled: Any) -> None:
            new = [(r, r.sampling_params.extra_args or {}) for r in scheduled.scheduled_new_reqs]
            for request, script in new:
                request.sampling_params.trace_decode_token_ids = script.get("reply")
            add(runner, scheduled)
            for request, script in new:
                own = torch.tensor(script.get("guesses", []), dtype=torch.int64)
                row = guesses[states.req_id_to_index[request.req_id], request.prompt_len :]
                row[: len(own)].copy_(own, non_blocking=True)

        def guessing(propose: Any, speculator: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            drafts = propose(speculator, batch, *args, **kwargs).shape[1]
            lengths = states.total_len.gpu[batch.idx_mapping]
            return guesses.unfold(1, drafts, 1)[batch.idx_mapping, lengths]

        for drafter in (MTPSpeculator, DFlash2Speculator):
            patching.wrap(drafter, "propose")(guessing)
