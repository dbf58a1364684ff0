"""Requests to a test server, and their comparison with the oracle."""

import base64
import contextlib
import hashlib
import io
import itertools
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from inference_patches import cli, envs
from inference_patches.errors import SetupError
from inference_patches.plan import table
from inference_patches.serving import launch, server
from tests.oracles import model as oracle

COMMAND = [sys.executable, "-m", "inference_patches"]
SERVE = [*COMMAND, "serve"]
COUNT_CACHED = "--enable-prompt-tokens-details"
STANDIN = Path(__file__).parents[1] / "standin"
KEY = "the-tests-key"
TOLERANCE = 0.05
FUSED = "gated norm: 3 one-pass | GDN projection: 3 fused"
PACKED = "linear: 3 fp16, 11 fp8"
FULL_GRAPHS = r"Capturing CUDA graphs \(.*FULL\): 100%"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SPAWNED = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # as users' servers start their processes
# With no GPU: little memory, and prompts in chunks.
TINY = ["--language-model-only", "--max-model-len=512", "--max-num-seqs=4"]
TINY += ["--max-num-batched-tokens=64", "--kv-cache-memory-bytes=100000000"]
PROBED = {"PYTHONPATH": f"{STANDIN / 'probe'}:{STANDIN / 'sm70'}", "VLLM_SERVER_DEV_MODE": "1"}
COMPILED_FOR_SM70 = "--worker-cls=sm70_worker.Worker"  # with PROBED
SMALL = ["--max-num-seqs=4", "--kv-cache-memory-bytes=200000000", "--gpu-memory-utilization=0.02"]
VOCABULARY = 1000
ALL_LOGPROBS = f"--max-logprobs={VOCABULARY}"
E4M3 = "--kv-cache-dtype=fp8_e4m3"
DRAFTS = 3
MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": DRAFTS})]
PROBE = "--worker-extension-cls=worker_probe.Probe"
FUSIONS_OFF = {"VLLM_SM70_GDN_RMSNORM_ONEPASS": "0", "VLLM_SM70_GDN_QPN8_BA_SPLIT": "0"}


def plain_vllm_serve():
    return [launch.vllm_program(), "serve"]


def counted(*tables):
    total = Counter()
    for part in " | ".join(tables).split(" | "):
        kind, routes = part.split(": ", 1)
        for number, route in re.findall(r"(\d+) (.+?)(?:, (?=\d+ )|$)", routes):
            total[kind, route] += int(number)
    return total


def _is_spawned(environment):
    return SPAWNED.items() <= environment.items()


def _serves_a_folder(command):
    program, model = command[: len(SERVE)], command[len(SERVE) :][:1]
    return program == SERVE and any(map(os.path.isdir, model))


def _doctor(command, environment, folder):
    """Its JSON for a command that serves. From this process, unless the server is as users'."""
    words = ["doctor", "--json", *command[command.index("serve") + 1 :]]
    if _is_spawned(environment):
        options = {"env": os.environ | environment, "cwd": folder, "stdout": subprocess.PIPE}
        return json.loads(subprocess.run([*COMMAND, *words], **options).stdout)
    with (
        mock.patch.dict(os.environ, environment),
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        cli.main(words)
    return json.loads(printed.getvalue())


class Server(server.Server):
    """Once it is ready, its route reports are held to the doctor's table.

    That is `routes`, if given, and otherwise the table for this command. Unless it is SPAWNED,
    `serve FOLDER` starts as the doctor's command, which saves half of a start's imports.
    """

    def __init__(self, command, environment, log, routes=None):
        self.command, self.environment, self.is_checked = command, environment, False
        self.folder, self.tables = log.parent, [routes] if routes else []
        if _serves_a_folder(command) and not _is_spawned(environment):
            plan = _doctor(command, environment, self.folder)
            assert plan["ok"], plan["checks"]
            command = [*plain_vllm_serve(), *plan["launch"]["arguments"]]
            environment = environment | plan["launch"]["environment"]
            self.tables = self.tables or [
                plan["model"][key] for key in ("routes", "draft_routes") if key in plan["model"]
            ]
        super().__init__(command, environment, log)

    def _planned(self):
        if self.tables:
            return list(map(table.describe, self.tables))
        if printed := re.findall(r"^ok +(?:draft )?routes +(.*)", self.log(), re.MULTILINE):
            return printed
        flags = {flag.name: "0" for flag in envs.VLLM_FLAGS} | self.environment
        return [table.describe(_doctor(self.command, flags, self.folder)["model"]["routes"])]

    def wait_until_ready(self):
        super().wait_until_ready()
        if not self.is_checked and (reports := self.route_reports()):
            taken = {" | ".join(report.split(" | ")[1:-1]) for report in reports}
            if any(word.startswith("-pp=") for word in self.command):  # each has its own layers
                stages = (" | ".join(report.split(" | ")[1:-1]) for report in reports)
                assert counted(*stages) == counted(*self._planned())
            else:
                assert taken == set(self._planned())
            self.is_checked = True
        return self


def as_v100s(ranks, caches):
    """The environment in which a server takes this GPU for V100s."""
    assert torch.__version__.startswith("2.10."), "serve on the torch that users get"
    paths = [STANDIN, STANDIN / "probe"]
    return {
        "PYTHONPATH": os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")]),
        "STANDIN_RANKS": str(ranks),
        "VLLM_SM70_ANY_DEVICE": "0",
        **SPAWNED,
        "VLLM_SERVER_DEV_MODE": "1",  # for `probe`
        "OMP_NUM_THREADS": "1",
        "TRITON_CACHE_DIR": str(caches.with_name("triton")),
        "VLLM_CACHE_ROOT": str(caches.with_name("vllm")),
    }


def decode_tops(choice):
    return [
        {int(token.removeprefix("token_id:")): value for token, value in top.items()}
        for top in choice["logprobs"]["top_logprobs"]
    ]


def complete(server, prompt_length, new_tokens=12, model_name=None):
    """The tokens, and the top 20 log-probabilities of each but the first."""
    prompt = random.Random(prompt_length).choices(range(900), k=prompt_length)
    (choice,) = server.post(
        "/v1/completions",
        model=model_name,
        prompt=prompt,
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=20,
        prompt_logprobs=20,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )["choices"]
    tops = [
        {int(token): entry["logprob"] for token, entry in top.items()}
        for top in choice["prompt_logprobs"][1:]
    ] + decode_tops(choice)
    assert len(tops) == prompt_length + new_tokens - 1 and all(len(top) >= 20 for top in tops)
    return prompt + choice["token_ids"], tops


def errors(tops, expected):
    differences = [
        torch.tensor(list(top.values())) - row[list(top)]
        for top, row in zip(tops, expected, strict=True)
    ]
    return torch.cat(differences)


def _distance(tops, expected):
    return errors(tops, expected).abs().max().item()


def distances(model, completion):
    """The largest error of a log-probability in prefill, and in decode."""
    tokens, tops = completion
    expected = oracle.log_probabilities(model, tokens[:-1])
    return _distance(tops[:-11], expected[:-11]), _distance(tops[-11:], expected[-11:])


def completions(server):
    """Of prompts that take each kernel, alone and then batched."""
    alone = [complete(server, length) for length in (7, 40, 200)]
    with ThreadPoolExecutor() as pool:
        return alone + list(pool.map(lambda length: complete(server, length), (5, 17, 90)))


def worst_distances(server, model):
    """In prefill and in decode."""
    worst = torch.tensor([distances(model, each) for each in completions(server)]).amax(dim=0)
    print("largest log-probability errors: prefill {:.4f}, decode {:.4f}".format(*worst))
    return worst


def worst_distance(server, model):
    return worst_distances(server, model).max()


def image_distance(server, model, folder):
    pixels = torch.randint(256, (64, 96, 3), dtype=torch.uint8).numpy()
    image, png = Image.fromarray(pixels), io.BytesIO()
    image.save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    reply = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": content}],
        max_tokens=1,
        chat_template_kwargs={"enable_thinking": False},
        logprobs=True,
        top_logprobs=20,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    top = {
        int(entry["token"].removeprefix("token_id:")): entry["logprob"]
        for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    }
    tokens = reply["prompt_token_ids"]
    is_image = torch.tensor([tokens]) == model.config.image_token_id
    assert is_image.sum() == 6  # 64 x 96 pixels in patches of 32
    inputs = AutoProcessor.from_pretrained(folder).image_processor(image, return_tensors="pt")
    expected = oracle.log_probabilities(model, tokens, mm_token_type_ids=is_image.int(), **inputs)
    return _distance([top], expected[-1:])


def probe(server, name):
    """Each rank's answer, from a server that was started with PROBE."""
    return server.post("/collective_rpc", method=f"probe_{name}")["results"]


def sampled(choices):
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return tokens, [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]


def stream_digest(server):
    """The SHA-256 of 256 seeded, sampled tokens, with the whole distribution behind each."""
    events = server.stream(
        "/v1/completions",
        prompt=random.Random(0).choices(range(900), k=100),
        max_tokens=256,
        temperature=1.0,
        top_k=200,
        top_p=0.95,
        seed=7,
        ignore_eos=True,
        logprobs=VOCABULARY,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    choices = [event["choices"][0] for event in events]
    tokens, _ = sampled(choices)
    tops = [sorted(top.items()) for choice in choices for top in decode_tops(choice)]
    assert len(tokens) == 256 and len(set(tokens)) > 50
    assert [len(top) for top in tops] == [VOCABULARY] * 256
    return hashlib.sha256(repr((tokens, tops)).encode()).hexdigest()


def greedy(server, seed, new_tokens=48):
    """The tokens and their log-probabilities."""
    reply = server.post(
        "/v1/completions",
        prompt=random.Random(seed).choices(range(900), k=5 + 3 * seed),
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=0,
        return_token_ids=True,
    )
    return sampled(reply["choices"])


def steps_by_accepted_drafts(server):
    at_least = server.metric("spec_decode_num_drafts_total")
    at_least += server.metric("spec_decode_num_accepted_tokens_per_pos_total")
    return [more - fewer for more, fewer in itertools.pairwise([*at_least, 0])]


def assert_takes_the_longest_lists(server):
    """One token more in any of them would overflow a table of the sampler's."""
    request = {"prompt": [1], "max_tokens": 2, "min_tokens": 2, "stop_token_ids": list(range(112))}
    request["allowed_token_ids"] = [200 + at % 500 for at in range(1024)]
    assert server.post("/v1/completions", **request)["usage"]["completion_tokens"] == 2
    with pytest.raises(SetupError, match=r"400.*allowed_token_ids"):
        server.post("/v1/completions", **request | {"allowed_token_ids": [200] * 1025})
