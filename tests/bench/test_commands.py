import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from vllm_paged_prefill_plugin.cli.bench import app, contenders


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


def test_help_loads_neither_pytorch_nor_vllm():
    command = [sys.executable, "-X", "importtime", "-m", "vllm_paged_prefill_plugin.cli.bench", "kernels", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "vllm"}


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
