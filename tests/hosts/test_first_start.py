"""The README's command as an owner first runs it: by hub name, on `serve`'s own settings."""

import psutil
import pynvml
import pytest
import torch

from tests.oracles import model as oracles
from tests.support import hub as mock
from tests.support import served
from tests.support.checkpoints import with_draft_layer
from tests.support.served import Server

pytestmark = pytest.mark.full


def with_a_context(server):
    """The server's processes that hold memory on the card."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    users = {user.pid for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    family = [leader := psutil.Process(server.process.pid), *leader.children(recursive=True)]
    return [process.name() for process in family if process.pid in users]


@pytest.mark.gpu
def test_unsloths_files_download_and_answer_with_mtp_on_four_ranks(checkpoint, tmp_path):
    folder = mock.in_unsloths_files(
        with_draft_layer(checkpoint, tmp_path / "draft"), tmp_path / "hub"
    )
    command = [
        *served.SERVE,
        mock.NAME,
        "-tp=4",
        "--distributed-executor-backend=mp",
        *served.SMALL,
    ]
    with mock.serving(folder, tmp_path / "home") as hub:
        environment = served.as_v100s(4, tmp_path / "caches") | hub.environment
        with Server(command, environment, tmp_path / "log") as server:
            distance = served.worst_distance(server.wait_until_ready(), oracles.load(folder))
            assert distance <= served.TOLERANCE and server.drafted().accepted > 0
            print(users := with_a_context(server))
            assert all("Worker" in name for name in users)
    log, weights = server.log(), hub.files["model.safetensors"]
    assert log.index(f"Downloading {mock.NAME}: 100%") < log.index("MTP with up to 7 drafts")
    assert len(weights) < hub.sent["model.safetensors"] < 1.5 * len(weights)


@pytest.mark.gpu
def test_vllms_binding_of_nccl_passes_the_trial_from_a_graph_too():
    """With one rank, since NCCL refuses a second on the card."""
    import torch.distributed as dist
    from vllm.distributed.device_communicators.pynccl import NCCLLibrary, PyNcclCommunicator

    from inference_patches.hosts.vllm.platform import collectives
    from inference_patches.runtime.ranks import link_trial

    collectives.accept_older_nccl()
    card, ranks = torch.device("cuda:0"), PyNcclCommunicator.__new__(PyNcclCommunicator)
    vars(ranks).update(rank=0, world_size=1, disabled=False, nccl=NCCLLibrary())
    ranks.unique_id = ranks.nccl.ncclGetUniqueId()
    ranks._init_comm(card)

    def all_gather(own):
        ranks.all_gather(joined := torch.full_like(own, torch.nan), own)
        return joined

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with collectives.meeting():
            link_trial.try_collectives(ranks.all_reduce, all_gather, dist.group.WORLD, card)
    finally:
        dist.destroy_process_group()
