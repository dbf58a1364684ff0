"""The largest requests that are taken leave the engine running, within its working memory."""

import dataclasses
import random

import pytest

from inference_patches.synthetic import shapes, writer
from tests.support import served
from tests.support.served import Server

pytestmark = [pytest.mark.gpu, pytest.mark.full]

QWENS_VOCABULARY = 248_320


def reserved(server):
    return max(rank["reserved"] for rank in served.probe(server, "memory"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_prompt_logprobs_take_little_memory(tmp_path, ranks):
    shape = dataclasses.replace(shapes.DEMO, vocabulary=QWENS_VOCABULARY)
    writer.write_checkpoint(tmp_path / "model", shape, device="cuda")
    command = [*served.SERVE, str(tmp_path / "model"), *served.SMALL, served.PROBE, f"-tp={ranks}"]
    command += ["--language-model-only", "--distributed-executor-backend=mp"]
    with Server(command, served.as_v100s(ranks, tmp_path / "caches"), tmp_path / "log") as server:
        request = {"prompt": random.Random(0).choices(range(200_000), k=4000), "max_tokens": 4}
        server.wait_until_ready().post("/v1/completions", **request, logprobs=20)
        before = reserved(server)
        (choice,) = server.post("/v1/completions", **request, prompt_logprobs=20)["choices"]
        growth = reserved(server) - before
        print(f"prompt_logprobs took {growth / 2**20:.0f} MiB more on each of {ranks} ranks")
        assert len(choice["prompt_logprobs"]) == 4000 and growth < 256 << 20
        served.assert_takes_the_longest_lists(server)
