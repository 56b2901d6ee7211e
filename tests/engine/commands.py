"""Runs the command line in a process that has imported vLLM. Reach it through `on_cpu` and `on_gpu`."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from typer.testing import CliRunner

from paged_prefill import PagedAttention
from vllm_paged_prefill_plugin.cli import app


def run(*arguments):
    with TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        outcome = CliRunner().invoke(app, [*map(str, arguments), "--json", str(path)], catch_exceptions=False)
        print(outcome.output)
        report = json.loads(path.read_text()) if path.exists() else None
    return SimpleNamespace(code=outcome.exit_code, output=outcome.stdout, errors=outcome.stderr, report=report)


def run_with_fault(*arguments):
    """In the BLHNC layout alone, the backend's scores are 3% too large. Engines are forks, and inherit that."""
    attend = PagedAttention.run

    def faulty(self, query, cache, output, scale, **options):
        wrong = os.environ.get("VLLM_KV_CACHE_LAYOUT") == "BLHNC"
        attend(self, query, cache, output, scale * (1.03 if wrong else 1), **options)

    PagedAttention.run = faulty
    return run(*arguments)


def run_with_fault_in_every_layer(*arguments):
    os.environ["VLLM_KV_CACHE_LAYOUT"] = "BLHNC"
    return run_with_fault(*arguments)
