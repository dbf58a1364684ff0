"""A vLLM plugin: the engine loads no model, and writes what the test's script tells it to.

All else is the real API server, with its tokenizer, image processor, stop strings and parsers.
tests/support/scripted.py has the test's side.
"""

import asyncio
import os
from itertools import takewhile
from operator import eq
from types import SimpleNamespace

import httpx
import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.serial_utils import MsgpackEncoder

BLOCK = 16
REMEMBERED = 8  # prompts


def certain(tokens, alternatives):
    ids = torch.tensor(tokens, dtype=torch.int32)[:, None].repeat(1, alternatives + 1)
    return LogprobsTensors(ids, torch.zeros(ids.shape), torch.ones(len(tokens), dtype=torch.int32))


class ScriptedEngine:
    engine_ranks_managed = (0,)

    def __init__(self, renderer, **_):
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.tokenizer, self.prompts, self.tasks = renderer.tokenizer, [], {}
        self.outputs = asyncio.Queue()
        self.script = httpx.AsyncClient(base_url=os.environ["SCRIPT_URL"], trust_env=False)

    def cached(self, prompt):
        shared = (sum(takewhile(bool, map(eq, prompt[:-1], earlier))) for earlier in self.prompts)
        count = max(shared, default=0) // BLOCK * BLOCK
        self.prompts = [prompt, *self.prompts][:REMEMBERED]
        return count

    async def write(self, request):
        prompt, sampling = list(request.prompt_token_ids), request.sampling_params
        stats = PrefillStats()
        stats.set(len(prompt), self.cached(prompt), 0)
        turn = {
            "prompt": self.tokenizer.decode(prompt),
            "tokens": len(prompt),
            "cached": stats.num_cached_tokens,
            "images": len(request.mm_features or ()),
        }
        line = (await self.script.post("/", json=turn, timeout=None)).json()
        tokens = self.tokenizer.encode(line["text"], add_special_tokens=False)
        tokens = [*tokens, self.tokenizer.eos_token_id]
        finish = FinishReason.LENGTH if len(tokens) > sampling.max_tokens else FinishReason.STOP
        tokens, size = tokens[: sampling.max_tokens], line["step_tokens"]
        await asyncio.sleep(line["prefill_seconds"])
        for at in range(0, len(tokens), size):
            output = EngineCoreOutput(request.request_id, tokens[at : at + size])
            if at + size >= len(tokens):
                output.finish_reason = finish
            if sampling.num_logprobs is not None:
                output.new_logprobs = certain(output.new_token_ids, sampling.num_logprobs).tolists()
            if at == 0:
                output.prefill_stats = stats
            if at == 0 and sampling.prompt_logprobs is not None and prompt[1:]:
                output.new_prompt_logprobs_tensors = certain(prompt[1:], sampling.prompt_logprobs)
            self.outputs.put_nowait(EngineCoreOutputs(outputs=[output]))
            await asyncio.sleep(line["step_seconds"])

    async def add_request_async(self, request):
        MsgpackEncoder().encode(request)  # which fails for what could not reach a real engine
        task = self.tasks[request.request_id] = asyncio.create_task(self.write(request))
        task.add_done_callback(lambda _: self.tasks.pop(request.request_id, None))

    async def abort_requests_async(self, request_ids):
        for task in filter(None, map(self.tasks.get, request_ids)):
            task.cancel()

    async def get_output_async(self):
        return await self.outputs.get()

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def reset_mm_cache_async(self):
        pass

    def dp_engines_running(self):
        return False

    def shutdown(self, timeout=None):
        for task in list(self.tasks.values()):
            task.get_loop().call_soon_threadsafe(task.cancel)


def register():
    EngineCoreClient.make_async_mp_client = ScriptedEngine
