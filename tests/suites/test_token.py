import pytest

from inference_patches.suites.token import summarize


@pytest.mark.parametrize(("slowest", "warns"), [(1005, False), (1090, True)])
def test_the_row_holds_medians_and_unsteady_runs_are_called_out(slowest, warns):
    report = summarize({"ours": [slowest, 1000, 1002], "marlin": [1500, 1501, 1499]}, [])
    assert report.rows == [{"case": "1 client", "ours_us": 1002, "marlin_us": 1500}]
    assert any("differ by 9.0%" in note for note in report.notes) == warns
    assert len(report.notes) == 2 + warns
