"""The `bench kernels` command."""

# ruff: noqa: B006 (typer reads list defaults and never changes them)

from __future__ import annotations

from functools import partial
from itertools import chain, product
from typing import TYPE_CHECKING, Annotated

import typer

from ..options import JsonPath, fail
from .cases import SPARSE_BLOCK, SUITES, Case, Layout, load_cases
from .options import Layers, Only, Seconds, TerabytesPerS, Tflops, select
from .results import H100, OURS_FP8, Peaks
from .runner import Runner, check_geometries, choose, is_ours
from .tables import CaseTable, dense_costs, sparse_costs, summary

if TYPE_CHECKING:
    from .launch import Contender

LEGEND = """\
Times are microseconds a layer; 'plan' is a step's planning on the GPU, and 'host' the host's time for an eager call.
'vs' is our speed-up, and 'stock' the fastest peer but cascade and msa. 'error' is relative, against float64 on the
cache as stored. A peer's time includes quantising an fp8 output, but not quantising its query for an fp8 cache.
'fp8' is ours-fp8, which rounds its queries to fp8 within the timed kernel. 'scratch' is a call's peak allocation."""


def command(
    cases: Annotated[
        list[str],
        typer.Option(metavar="FILE", help=f"A JSON file of cases, or a suite: {', '.join(SUITES)}. Repeatable."),
    ] = ["serving"],
    only: Only = "",
    page_size: Annotated[list[int], typer.Option(help="Tokens in a page, unless a case fixes them. Repeatable.")] = [
        64
    ],
    layout: Annotated[list[Layout], typer.Option(help="The cache's layout. Repeatable.")] = [Layout.BLNHC],
    layers: Layers = None,
    contenders: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Comma-separated, from ours, ours-fp8 (fp8_queries), ours-portable, fa2, fa3, fa4, triton (vLLM's), "
            "flashinfer and cascade (two passes of FA3). For sparse cases: ours, m3-token, m3-tiled and m3-decode "
            "(vLLM's) and msa (FlashInfer's, for fp8 in LBHNC). A peer runs the cases that its vLLM backend serves.",
            show_default="ours, ours-fp8 and every installed peer",
        ),
    ] = None,
    flashinfer_head_size: Annotated[
        list[int] | None,
        typer.Option(help="Keep FlashInfer, which compiles each variant for minutes, to this head size. Repeatable."),
    ] = None,
    seconds: Seconds = 0.2,
    tflops: Tflops = H100.tflops,
    terabytes_per_s: TerabytesPerS = H100.terabytes_per_s,
    json_path: JsonPath = None,
) -> None:
    """Time our attention kernels beside their peers, and check each against float64."""
    suites = _load_suites(cases, only)
    check_geometries((case for cases in suites.values() for case in cases), page_size)
    # Dense and block-sparse cases have different peers, so a suite that has both gets two tables.
    groups = {
        (suite, sparse): alike
        for (suite, members), sparse in product(suites.items(), (False, True))
        if (alike := [case for case in members if bool(case.top_k) == sparse])
    }
    chosen = _choose(contenders, {sparse for _, sparse in groups}, flashinfer_head_size)

    from .measure import Trial

    alone = all(len(some) <= 1 for some in chosen.values())
    runner = Runner(suites, Peaks(tflops, terabytes_per_s), json_path, LEGEND, isolate=not alone)
    for ((suite, sparse), members), size, order in product(groups.items(), page_size, layout):
        if sparse and size != page_size[0]:
            continue
        size = SPARSE_BLOCK if sparse else size
        names = [name for name in chosen[sparse] if name != OURS_FP8 or any(case.static_fp8 for case in members)]
        subjects = [name for name in names if is_ours(name) and (name != OURS_FP8 or "ours" not in names)]
        costs = sparse_costs if sparse else dense_costs
        table = CaseTable((case.name for case in members), names, next(iter(subjects), "ours"), costs)
        typer.echo(f"\n{suite}, page size {size}, layout {order}")
        trials = [Trial(case, size, order, layers, seconds, runner.run.peaks) for case in members]
        results = runner.measure(suite, trials, chosen[sparse], table)
        for subject in subjects:
            typer.echo(f"\n{summary(results, names, subject)}")
    runner.finish()


def _load_suites(sources: list[str], only: str) -> dict[str, list[Case]]:
    try:
        suites = {source: load_cases(source) for source in sources}
    except ValueError as error:
        fail(error)
    wanted = select((case.name for cases in suites.values() for case in cases), only)
    return {name: kept for name, cases in suites.items() if (kept := [case for case in cases if case.name in wanted])}


def _choose(
    listed: str | None, kinds: set[bool], flashinfer_head_sizes: list[int] | None
) -> dict[bool, dict[str, Contender]]:
    """The contenders for dense cases, under False, and for sparse ones, under True."""
    from .contenders import CONTENDERS, flashinfer, why_unavailable
    from .sparse_contenders import SPARSE_CONTENDERS

    offered = {sparse: SPARSE_CONTENDERS if sparse else CONTENDERS for sparse in sorted(kinds)}
    known = list(dict.fromkeys(chain(*offered.values())))
    names = choose("kernels", listed, known, why_unavailable, unless_listed={"ours-portable"})
    chosen = {sparse: {name: some[name] for name in names if name in some} for sparse, some in offered.items()}
    if flashinfer_head_sizes:
        if "flashinfer" not in names:
            fail("--flashinfer-head-size was given, but flashinfer is not among the contenders")
        chosen[False]["flashinfer"] = partial(flashinfer, head_sizes=flashinfer_head_sizes)
    return chosen
