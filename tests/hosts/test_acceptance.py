import pytest


@pytest.mark.parametrize(
    ("every", "warnings"), [([2], 0), ([50], 1), ([50, 50], 1), ([50, 2, 50], 2)], ids=str
)
def test_the_log_says_once_that_hardly_any_draft_is_accepted(host, caplog, every, warnings):
    from inference_patches.hosts.vllm.speculation.acceptance import Tally

    tally = Tally()
    for gap in every:
        for number in range(2000):
            tally.add(number % gap == 0)
    assert sum("40 drafts were accepted in 2000" in line for line in caplog.messages) == warnings
