"""The `bench kernels` command."""

# ruff: noqa: B006 (typer reads list defaults and never changes them)

from __future__ import annotations

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Annotated

import typer

from .cases import SUITES, Case, Layout, load_cases
from .options import JsonPath, Only, fail, save, select
from .results import H100, OURS_FP8, Peaks, Result, Run
from .tables import CaseTable, summary

if TYPE_CHECKING:
    from .launch import Contender

LEGEND = """\
Times are microseconds a layer; 'plan' is a step's planning on the GPU, and 'host' the host's time for an eager call.
'vs' is our speed-up, and 'stock' the fastest peer but cascade. 'error' is relative, against float64 on the cache as
stored. A peer's time includes quantising an fp8 output, but not quantising its query for an fp8 cache.
'fp8' is ours-fp8, which rounds its queries to fp8 within the timed kernel."""


def command(
    cases: Annotated[
        list[str],
        typer.Option(metavar="FILE", help=f"A JSON file of cases, or a suite: {', '.join(SUITES)}. Repeatable."),
    ] = ["serving"],
    only: Only = "",
    page_size: Annotated[list[int], typer.Option(help="Tokens in a page. Repeatable.")] = [64],
    layout: Annotated[list[Layout], typer.Option(help="The cache's layout. Repeatable.")] = [Layout.BLNHC],
    layers: Annotated[
        int | None, typer.Option(min=1, help="Layers in the cache.", show_default="a power of two from 4 to 32")
    ] = None,
    contenders: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Comma-separated, from ours, ours-fp8 (fp8_queries), ours-portable, fa2, fa3, fa4, triton (vLLM's), "
            "flashinfer and cascade (two passes of FA3). A peer runs the cases that its vLLM backend serves.",
            show_default="ours, ours-fp8 and every installed peer",
        ),
    ] = None,
    flashinfer_head_size: Annotated[
        list[int] | None,
        typer.Option(help="Keep FlashInfer, which compiles each variant for minutes, to this head size. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on a case's timed turns.")] = 0.2,
    tflops: Annotated[float, typer.Option(min=1, help="The GPU's bf16 rate, for the floor.")] = H100.tflops,
    terabytes_per_s: Annotated[
        float, typer.Option(min=0.01, help="The GPU's memory bandwidth, for the floor.")
    ] = H100.terabytes_per_s,
    json_path: JsonPath = None,
) -> None:
    """Time our attention kernels beside their peers, and check each against float64."""
    suites = _load_suites(cases, only)
    _check_geometries(suites, page_size)
    chosen = _choose(contenders, flashinfer_head_size)

    import torch
    import triton

    from .measure import Trial
    from .worker import Worker

    versions = {"torch": str(torch.__version__), "triton": triton.__version__}
    run = Run(torch.cuda.get_device_name(), versions, Peaks(tflops, terabytes_per_s), {name: [] for name in suites})
    save(run, json_path)
    typer.echo(f"{run.gpu}\n{LEGEND}")

    # A lone contender has no others to take down with it, and starts sooner in this process.
    measure = Worker().run if len(chosen) > 1 else Trial.run
    for suite, size, order in product(suites, page_size, layout):
        names = [name for name in chosen if name != OURS_FP8 or any(case.static_fp8 for case in suites[suite])]
        subjects = [name for name in names if _is_ours(name) and (name != OURS_FP8 or "ours" not in names)]
        table = CaseTable((case.name for case in suites[suite]), names, *subjects[:1])
        typer.echo(f"\n{suite}, page size {size}, layout {order}\n\n{table.header()}")
        results = []
        for case in suites[suite]:
            try:
                result = measure(Trial(case, size, order, layers, seconds, run.peaks), chosen)
            except (MemoryError, ChildProcessError) as error:
                fail(f"{case.name}: {error}", code=1)
            results.append(result)
            run.suites[suite].append(result)
            save(run, json_path)
            typer.echo(table.row(result))
            _report_faults(result)
        for subject in subjects:
            typer.echo(f"\n{summary(results, names, subject)}")

    if failed := [r.case for results in run.suites.values() for r in results if any(map(_is_ours, r.faults))]:
        fail(f"our kernels failed on {', '.join(dict.fromkeys(failed))}", code=1)


def _is_ours(contender: str) -> bool:
    return contender.startswith("ours")


def _report_faults(result: Result) -> None:
    for name, fault in result.faults.items():
        typer.echo(f"{name} on {result.case}: {fault if _is_ours(name) else fault.splitlines()[-1]}", err=True)


def _load_suites(sources: list[str], only: str) -> dict[str, list[Case]]:
    try:
        suites = {source: load_cases(source) for source in sources}
    except ValueError as error:
        fail(error)
    wanted = select((case.name for cases in suites.values() for case in cases), only)
    return {name: kept for name, cases in suites.items() if (kept := [case for case in cases if case.name in wanted])}


def _check_geometries(suites: dict[str, list[Case]], page_sizes: list[int]) -> None:
    from .step import geometry_of

    for case, page_size in product((case for cases in suites.values() for case in cases), page_sizes):
        try:
            geometry_of(case, page_size)
        except ValueError as error:
            fail(f"{case.name}: {error}")


def _choose(listed: str | None, flashinfer_head_sizes: list[int] | None) -> dict[str, Contender]:
    import torch

    from .contenders import CONTENDERS, flashinfer, why_unavailable

    defaults = [name for name in CONTENDERS if name != "ours-portable"]
    names = defaults if listed is None else [name.strip() for name in listed.split(",")]
    if unknown := [name for name in names if name not in CONTENDERS]:
        fail(f"unknown contender {unknown[0]!r}: choose from {', '.join(CONTENDERS)}")
    if not torch.cuda.is_available():
        fail("bench kernels needs a GPU, and PyTorch sees none")

    chosen = {}
    for name in names:
        if not (reason := why_unavailable(name)):
            chosen[name] = CONTENDERS[name]
        elif listed is None:
            typer.echo(f"leaving out {name}: {reason}", err=True)
        else:
            fail(f"{name} cannot run: {reason}")
    if flashinfer_head_sizes:
        if "flashinfer" not in chosen:
            fail("--flashinfer-head-size was given, but flashinfer is not among the contenders")
        chosen["flashinfer"] = partial(flashinfer, head_sizes=flashinfer_head_sizes)
    return chosen
