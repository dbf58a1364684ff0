import json

import torch

from tests.support import rank_programs


def test_all_ranks_choose_alike_and_only_full_nvlink_gets_the_channel(tmp_path):
    torch.multiprocessing.spawn(rank_programs.agree_on_mock_machines, (tmp_path,), nprocs=4)
    expected = {
        "full NVLink": "channel",
        "two linked pairs": "no NVLink joins ranks 0 and 2",
        "PCIe only": "no NVLink joins ranks 0 and 1",
        "two machines": "the ranks are on several machines",
        "no memory on one rank": "peer memory failed on rank 3: the cause",
        "writes lost on one rank": "peer memory failed on rank 2: the cause",
    }
    assert [json.loads((tmp_path / str(rank)).read_text()) for rank in range(4)] == [expected] * 4
