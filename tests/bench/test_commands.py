import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from vllm_paged_prefill_plugin.cli.bench import app, contenders
from vllm_paged_prefill_plugin.cli.bench.measure import Trial
from vllm_paged_prefill_plugin.cli.bench.results import Result, Timing


def bench(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["kernels", "--cases", "absent.json"], "absent.json: No such file"),
        (["kernels", "--only", "("], "not a regular expression"),
        (["kernels", "--only", "absent"], "matches nothing"),
        (["kernels", "--page-size", "0"], "page_size must be positive"),
        (["kernels", "--cases", "features", "--page-size", "48"], "chunk (8192) must be a multiple"),
        (["kernels", "--contenders", "ours,fa9"], "unknown contender 'fa9'"),
        (["kernels"], "needs a GPU"),
        (["kernels", "--cases", "sparse", "--contenders", "fa3"], "choose from ours, m3-token"),
        (["flashinfer", "--cases", "absent.json"], "absent.json: No such file"),
        (["flashinfer", "--only", "absent"], "matches nothing"),
        (["flashinfer", "--page-size", "0"], "page_size must be positive"),
        (["flashinfer", "--contenders", "fa4"], "unknown contender 'fa4'"),
        (["flashinfer"], "bench flashinfer needs a GPU"),
        (["engine"], "bench engine needs a GPU"),
        (["engine", "--only", "absent"], "matches nothing"),
        (["engine", "--engine-args", "{"], "not JSON"),
        (["engine", "--engine-args", "[]"], "a JSON object"),
        (["engine", "--engine-args", '{"attention_backend": "TRITON_ATTN"}'], "use --baseline"),
        (["engine", "--json", "absent/results.json"], "cannot write absent/results.json"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(monkeypatch, arguments, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = bench(*arguments)
    [line] = outcome.output.splitlines()
    assert outcome.exit_code == 2
    assert cause in line


def test_naming_a_peer_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    outcome = bench("kernels", "--contenders", "ours,fa3")
    assert outcome.exit_code == 2
    assert outcome.output == "error: fa3 cannot run: it does not support this GPU (compute capability 8.0)\n"


@pytest.fixture
def pretend_gpu(monkeypatch):
    def run(trial, chosen):
        timings = {name: Timing(10, 1, 0) for name in chosen}
        return Result(trial.case.name, trial.page_size, trial.layout, 1, timings)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(contenders, "why_unavailable", lambda name: None)
    monkeypatch.setattr(Trial, "run", run)


def test_the_wrappers_run_a_users_cases_under_their_own_suites_name(pretend_gpu, tmp_path):
    case = {"name": "mine/ragged", "heads": [8, 2, 64], "requests": [[1, 8, 99]], "ragged": True}
    cases, results = tmp_path / "cases.json", tmp_path / "results.json"
    cases.write_text(json.dumps({"cases": [case]}))

    assert bench("flashinfer", "--cases", cases, "--contenders", "ours", "--json", results).exit_code == 0

    [result] = json.loads(results.read_text())["suites"]["flashinfer"]
    assert result["case"] == "mine/ragged"


def test_dense_and_sparse_cases_of_one_file_each_get_their_own_contenders(pretend_gpu, tmp_path):
    case = {"heads": [16, 1, 128], "requests": [[1, 8, 999]]}
    cases, results = tmp_path / "cases.json", tmp_path / "results.json"
    cases.write_text(json.dumps({"cases": [case | {"name": "a/sparse", "top_k": 2}, case | {"name": "a/dense"}]}))

    sizes = "--page-size", 16, "--page-size", 64
    outcome = bench("kernels", "--cases", cases, "--contenders", "fa3,m3-token", *sizes, "--json", results)

    assert outcome.exit_code == 0
    [found] = json.loads(results.read_text())["suites"].values()
    assert [(x["case"], x["page_size"], *x["timings"]) for x in found] == [
        ("a/dense", 16, "fa3"),
        ("a/dense", 64, "fa3"),
        ("a/sparse", 128, "m3-token"),
    ]


def test_a_missing_model_gets_one_line_and_no_engines_log(pretend_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("PAGED_PREFILL_CPU", "1")

    outcome = bench("engine", "--model", tmp_path)

    [line] = outcome.stderr.splitlines()
    assert (outcome.exit_code, line.startswith(f"error: {tmp_path}: ")) == (2, True)


def test_help_loads_neither_pytorch_nor_vllm():
    command = [sys.executable, "-X", "importtime", "-m", "vllm_paged_prefill_plugin.cli.bench", "kernels", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "vllm"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "figure"),
    [
        (["kernels", "--cases", "sparse", "--only", "decode/16x32k"], "scratch_mib"),
        (["flashinfer", "--only", "plain/decode-4x2k"], "plan_done_us"),
    ],
)
def test_a_case_is_measured_and_saved(tmp_path, arguments, figure):
    path = tmp_path / "results.json"
    assert bench(*arguments, "--contenders", "ours", "--json", path).exit_code == 0
    [[result]] = json.loads(path.read_text())["suites"].values()
    assert result["timings"]["ours"][figure] is not None


def writes_zeros(batch):
    return [contenders.Launch([layer.output.zero_ for layer in batch.layers])]


@pytest.mark.gpu
@pytest.mark.parametrize(("broken", "exit_code"), [("ours", 1), ("fa3", 0)])
def test_a_wrong_output_is_reported_and_fails_the_command_if_it_is_ours(monkeypatch, tmp_path, broken, exit_code):
    monkeypatch.setitem(contenders.CONTENDERS, broken, writes_zeros)
    monkeypatch.setattr(contenders, "why_unavailable", lambda name: None)
    path = tmp_path / "results.json"
    outcome = bench("kernels", "--only", "decode/4x2k", "--contenders", f"ours,{broken}", "--json", path)
    assert outcome.exit_code == exit_code
    assert f"{broken} on decode/4x2k: wrong output" in outcome.output
    [result] = json.loads(path.read_text())["suites"]["serving"]
    assert result["timings"][broken]["error"] == 1
