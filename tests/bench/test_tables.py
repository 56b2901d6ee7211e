import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_paged_prefill_plugin.cli.bench.engine import Comparison, Side
from vllm_paged_prefill_plugin.cli.bench.results import H100, Result, Run, Timing
from vllm_paged_prefill_plugin.cli.bench.tables import CaseTable, brief_table, family_table, summary, worst_case
from vllm_paged_prefill_plugin.cli.bench.traffic import Outcome
from vllm_paged_prefill_plugin.cli.options import save

CONTENDERS = ["ours", "fa3", "fa4", "cascade"]


def result(case, wrong=(), crashes=None, **times):
    timings = {name: Timing(us, 40, math.inf if name in wrong else 2e-3) for name, us in times.items()}
    return Result(case, 64, "BLNHC", 50, timings, crashes or {})


RESULTS = [
    result("shared/a", ours=100, fa3=400, fa4=200, cascade=150),
    result("shared/b", ours=100, fa3=800, fa4=10, wrong=["fa4"]),
    result("decode/c", ours=200, fa3=100, crashes={"fa4": "RuntimeError: no such tile"}),
    result("decode/d", ours=1, fa3=100, wrong=["ours"]),
]

FP8_RESULTS = [
    Result(case, 64, "BLNHC", 50, {
        "ours": Timing(ours, 40, 2e-3),
        "ours-fp8": Timing(lossy, 40, 3e-2, error_limit=0.1),
        "fa3": Timing(100, 40, 4e-2, error_limit=0.1),
    })
    for case, ours, lossy in [("e4m3/a", 125, 25), ("e4m3/b", 80, 100)]
]  # fmt: skip


def parse(table):
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def report(path):
    command = [sys.executable, "-m", "docs.report", path]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def test_only_right_answers_from_stock_peers_set_the_bar():
    table = CaseTable((r.case for r in RESULTS), CONTENDERS)
    rows = parse("\n".join([table.header(), *map(table.row, RESULTS)]))
    assert [row["vs stock"] for row in rows.values()] == ["2.00", "8.00", "0.50", ""]
    assert [row["fa4"] for row in rows.values()] == ["200.0", "failed", "failed", ""]
    assert rows["decode/d"]["ours"] == "failed"


def test_family_means_are_geometric_and_say_when_cases_are_missing():
    rows = parse(family_table(RESULTS, CONTENDERS))
    assert rows["shared"] == {
        "cases": "2",
        "vs stock": "4.00",
        "vs fa3": "5.66",
        "vs cascade": "1.50 (1 of 2)",
        "of floor": "50%",
        "worst vs stock": "2.00",
    }
    assert rows["decode"]["vs stock"] == "0.50 (1 of 2)"
    assert (rows["all"]["vs stock"], rows["all"]["worst vs stock"]) == ("2.00 (3 of 4)", "0.50")
    assert worst_case(RESULTS) == "The worst case is decode/c, at 0.50 times the speed of fa3."


def test_a_peer_that_is_lossy_by_design_counts_and_shows_its_error():
    timings = {"ours": Timing(100, 40, 2e-3), "fa4": Timing(90, 40, 4e-2, error_limit=0.1), "fa3": Timing(9, 40, 4e-2)}
    [row] = parse(brief_table([Result("e4m3/a", 64, "BLNHC", 50, timings)])).values()
    assert list(row.values()) == ["100.0", "fa4", "90.0", "0.90", "50%", "2.0e-03", "4.0e-02"]


def test_an_fp8_cache_shows_both_speedups_and_all_three_errors():
    table = CaseTable(["e4m3/a"], ["ours", "ours-fp8", "fa3"])
    for text in brief_table(FP8_RESULTS), f"{table.header()}\n{table.row(FP8_RESULTS[0])}":
        row = parse(text)["e4m3/a"]
        assert [row[name] for name in ("ours-fp8", "vs stock", "fp8 vs stock")] == ["25.0", "0.80", "4.00"]
        assert [row[name] for name in ("error", "fp8 error", "stock error")] == ["2.0e-03", "3.0e-02", "4.0e-02"]


def test_the_summary_sets_fp8_queries_beside_the_default_on_the_same_cases():
    table, _, default, lossy = summary([*RESULTS, *FP8_RESULTS], [*CONTENDERS, "ours-fp8"]).split("\n\n")
    row = parse(table)["e4m3"]
    assert (row["fp8 vs stock"], row["worst vs stock"], row["worst fp8 vs stock"]) == ("2.00", "0.80", "1.00")
    assert "mean of ours is 1.00. The worst case is e4m3/a, at 0.80" in default
    assert "mean of ours-fp8 is 2.00. The worst case is e4m3/b, at 1.00" in lossy


def test_the_report_script_rebuilds_the_tables_from_a_results_file(tmp_path):
    save(
        Run("a GPU", {}, H100, {"serving": RESULTS, "features": RESULTS, "fp8": FP8_RESULTS}), tmp_path / "results.json"
    )
    printed = report(tmp_path / "results.json")
    assert family_table(RESULTS, CONTENDERS) in printed
    assert brief_table(RESULTS) in printed
    assert summary(FP8_RESULTS, ["ours-fp8", "fa4"]) in printed
    assert brief_table(FP8_RESULTS) in printed


def test_the_report_script_shows_scratch_skipping_and_the_hosts_times(tmp_path):
    sparse = {
        "ours": Timing(100, 40, 2e-3, scratch_mib=300),
        "m3-token": Timing(400, 40, 2e-3, scratch_mib=0),
        "m3-tiled": Timing(900, 40, 2e-3, scratch_mib=7),
        "msa": Timing(50, 40, 2e-3),
    }
    wrappers = {
        "ours": Timing(100, 41, 2e-4, plan_host_us=150, plan_done_us=170, skipped=0.7),
        "ours-base": Timing(130, 40, 2e-4),
        "fa3": Timing(200, 22, 2e-4, plan_host_us=300, plan_done_us=310),
    }
    suites = {"mine.json": sparse, "flashinfer": wrappers}
    results = {name: [Result(f"{name}/a", 16, "LBNHC", 50, timings)] for name, timings in suites.items()}
    save(Run("a GPU", {}, H100, results), tmp_path / "results.json")

    paragraphs = report(tmp_path / "results.json").strip().split("\n\n")
    kernels, runs, hosts = (next(iter(parse(text).values())) for text in paragraphs if text.startswith("| case"))
    assert [kernels[x] for x in ("vs stock", "vs msa", "scratch MiB", "stock scratch")] == [
        "4.00",
        "0.50",
        "300.0",
        "0.0",
    ]
    assert [runs[x] for x in ("vs stock", "vs base", "skipped")] == ["2.00", "1.30", "70%"]
    assert list(hosts.values()) == ["150", "300", "170", "310", "41", "22"]


def test_an_infinite_error_is_saved_as_valid_json_and_reported_as_a_failure(tmp_path):
    path = tmp_path / "results.json"
    save(Run("a GPU", {}, H100, {"serving": [result("decode/a", wrong=["fa3"], ours=100, fa3=90)]}), path)

    json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert "failed" in report(path)


def test_the_engine_table_takes_medians_and_shows_the_range_of_the_speedup():
    def side(backend, *seconds):
        return Side(backend, outcomes={"long": [Outcome(s, 100 / s, 1 / s, (s, 2 * s), None) for s in seconds]})

    rows = parse(Comparison("model", 1, True, side("THEIRS", 4, 6, 20), side("OURS", 2, 4, 5)).table())
    assert rows["long, OURS"]["speed-up (range)"] == "1.500 (1.500 to 4.000)"
    assert rows["long, OURS"]["tokens/s"] == "25"
    assert rows["long, THEIRS"]["first token ms"] == "6.0"
    assert rows["long, THEIRS"]["per token ms"] == ""


@pytest.mark.parametrize(("side_by_side", "order"), [(True, "both at once"), (False, "in turn")])
def test_the_engine_footer_gives_each_start_up_and_how_they_were_made(side_by_side, order):
    sides = Side("THEIRS", start_up_seconds=30.04), Side("OURS", start_up_seconds=31.26)

    assert f"Start-up, {order}: THEIRS 30.0 s, OURS 31.3 s." in Comparison("model", 1, side_by_side, *sides).footer()
