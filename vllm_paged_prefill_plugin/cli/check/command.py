"""The `check` command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..bench.cases import Layout
from ..engines import EngineArguments, choose_device, device_name, loading, one_line, parse_engine_arguments
from ..options import JsonPath, fail, save
from .report import LEGEND, ON_CPU, ON_GPU, Finding, Report

if TYPE_CHECKING:
    from .kinds import Kind, Subject

PEERS = ("fa2", "fa3", "fa4", "triton", "flashinfer")
OWN_OPTIONS = {
    "model": "MODEL",
    "attention_backend": "--baseline",
    "kv_cache_dtype": "--kv-cache-dtype",
    "tensor_parallel_size": "--tensor-parallel-size",
}


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a local folder or a config.json.")],
    kv_cache_dtype: Annotated[str, typer.Option(help="The cache's type, as vLLM names it.")] = "auto",
    tensor_parallel_size: Annotated[int, typer.Option(min=1, help="Check the heads of one of so many ranks.")] = 1,
    layout: Annotated[Layout, typer.Option(envvar="VLLM_KV_CACHE_LAYOUT", help="The cache's layout.")] = Layout.LBNHC,
    baseline: Annotated[
        str | None,
        typer.Option(help=f"The kernel to time on dense layers: {', '.join(PEERS)}.", show_default="vLLM's choice"),
    ] = None,
    engine_args: EngineArguments = "{}",
    json_path: JsonPath = None,
) -> None:
    """Say whether each kind of layer in a model is supported, how exact it is and how fast. Exits 1 if any fails."""
    arguments = parse_engine_arguments(engine_args, OWN_OPTIONS) | {"kv_cache_dtype": kv_cache_dtype}
    for key in arguments:
        if key.endswith("_parallel_size"):
            fail(f"--engine-args cannot set {key}: check builds the model on one rank")
    if baseline not in (None, *PEERS):
        fail(f"--baseline must be one of {', '.join(PEERS)}, not {baseline!r}")
    if model.endswith(".json") and not Path(model).is_file():
        fail(f"{model}: No such file")
    report = Report(model)
    save(report, json_path)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    on_gpu = choose_device()
    if baseline:
        _require(baseline, on_gpu)
    report.device = device_name(on_gpu)
    typer.echo(f"{model} on the {report.device}")

    for kind, layers in _survey(model, arguments, tensor_parallel_size).items():
        finding = Finding(kind.description, layers, fault=kind.refusal)
        typer.echo(f"\n{finding.heading()}")
        if kind.subject:
            _try(kind.subject, finding, layout, baseline, on_gpu)
        typer.echo(finding.outcome())
        report.kinds.append(finding)
        save(report, json_path)

    report.passed = not (fault := report.fault())
    save(report, json_path)
    if any(finding.measurements for finding in report.kinds):
        typer.echo(f"\n{LEGEND} {ON_GPU if on_gpu else ON_CPU}")
    typer.echo(f"\nFAIL: {fault}" if fault else "\nPASS")
    raise typer.Exit(0 if report.passed else 1)


def _require(peer: str, on_gpu: bool) -> None:
    if not on_gpu:
        fail("--baseline needs a GPU, and PyTorch sees none")
    from ..bench.contenders import why_unavailable

    if reason := why_unavailable(peer):
        fail(f"{peer} cannot run: {reason}")


def _survey(model: str, arguments: dict[str, object], ranks: int) -> dict[Kind, list[str]]:
    from vllm_paged_prefill_plugin.settings import Settings

    from .kinds import Kind, kinds_of
    from .skeleton import build, configure

    with loading(model):
        config = configure(model, arguments)
        if Settings.from_config(config).skip_softmax:
            raise ValueError("what skip_softmax loses depends on the weights, so try it with eval --skip-softmax")
        try:
            build(config)
        except (AssertionError, RuntimeError, ValueError) as error:
            return {Kind(f"{config.model_config.architecture} would not start", one_line(error) or repr(error)): []}
        return kinds_of(config, ranks)


def _try(subject: Subject, finding: Finding, layout: Layout, baseline: str | None, on_gpu: bool) -> None:
    import torch

    from .trial import kernel_of, measure, steps_for

    device = torch.device("cuda" if on_gpu else "cpu")
    try:
        finding.kernel = kernel_of(subject, device)
        for step in steps_for(subject, device):
            typer.echo(f"running: {step.name}", err=True)
            finding.measurements.append(measure(subject, step, layout, device, baseline))
    except (RuntimeError, ValueError) as error:
        finding.fault = one_line(error)
