import pytest

from inference_patches.serving import arguments
from inference_patches.suites import context, token
from inference_patches.suites.baselines import marlin
from inference_patches.suites.support import profile, proxy
from inference_patches.suites.token import cases, summarize
from scripts import chart


@pytest.mark.parametrize(("slowest", "warns"), [(1005, False), (1090, True)])
def test_the_row_holds_medians_and_unsteady_runs_are_called_out(slowest, warns):
    runs = {"ours": [slowest, 1000, 1002], "marlin": [1500, 1501, 1499]}
    report = summarize({"1 client": runs}, {})
    assert report.rows == [{"case": "1 client", "ours_us": 1002, "marlin_us": 1500}]
    assert any("differ by 9.0%" in note for note in report.notes) == warns
    assert len(report.notes) == 2 + warns


def test_the_chart_shows_clients_and_no_first_token(tmp_path):
    times = {"1 client": {"ours": [2000]}, "4 clients": {"ours": [8000]}}
    rows = summarize(times | {"first token": {"ours": [9]}}, {}).rows
    chart.draw({"device": "some card", "rows": rows}, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert "some card" in drawn and ">500<" in drawn and "first token" not in drawn
    assert "4 clients" in drawn and ">125<" in drawn


def test_clients_are_timed_only_while_all_of_them_decode():
    early = [(0.0, 1), (5.0, 1), (6.0, 1), (8.0, 2), (9.0, 1)]
    late = [(5.0, 1), (7.0, 2), (9.0, 2), (9.1, 1)]
    assert cases.while_all_decode([early, late]) == 1e6
    assert cases.while_all_decode([early, [(10.0, 1), (11.0, 1)]]) is None


def test_a_step_counts_its_graph_and_the_kernels_up_to_the_next():
    def kernel(name, at, launch):
        return {"cat": "kernel", "name": name, "ts": at, "dur": 2, "args": {"correlation": launch}}

    eager = [kernel("prefill", at, 100 + at) for at in range(9)] + [{"cat": "cpu_op"}]
    graphs = [kernel("linear", 10 * step + at, step) for step in (1, 2, 3) for at in range(3)]
    heads = [kernel("void head", 10 * step + 5, 50 + step) for step in (1, 2, 3)]
    assert profile.per_step(eager + heads + graphs) == [("linear", 3, 6), ("head", 1, 2)]
    assert profile.per_step(eager) == []


def test_the_servers_that_time_a_prompt_cache_none(tmp_path, monkeypatch):
    monkeypatch.setattr(marlin, "is_available", lambda device: False)
    monkeypatch.setattr(proxy, "rounds", lambda folder, contenders, *_: contenders)
    contenders = [*token._proxy_rounds(tmp_path, tmp_path, None).values()]
    for contender in [*contenders, *context._contenders(tmp_path).values()]:
        options = arguments.read([str(tmp_path), *contender.arguments]).options
        assert options["enable_prefix_caching"] is False
