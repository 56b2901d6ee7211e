"""The `bench flashinfer` command."""

from typing import Annotated

import typer

from ..options import JsonPath, fail
from .cases import Layout, load_wrapper_cases
from .options import Layers, Only, Seconds, TerabytesPerS, Tflops, select
from .results import H100, WRAPPER_SUITE, Peaks
from .runner import Runner, check_geometries, choose
from .tables import CaseTable, host_table, summary, wrapper_costs

LEGEND = """\
Times are microseconds a layer in float16. fa2 and fa3 are FlashInfer's backends, 'stock' is the faster of them, and
'vs' is our speed-up. ours-base has pages of 64 where the case has pages of 1, and is dense where the case skips tiles;
FlashInfer never skips. 'error' is relative, against float64. 'plan host' and 'run host' are the times until a call
returns, and 'plan done' the time until the GPU has finished too. Planning includes packing a custom mask."""


def command(
    source: Annotated[
        str, typer.Option("--cases", metavar="FILE", help="A JSON file of cases, in place of the built-in suite.")
    ] = WRAPPER_SUITE,
    only: Only = "",
    page_size: Annotated[int, typer.Option(help="Tokens in a page, unless a case fixes them.")] = 16,
    layers: Layers = None,
    contenders: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="Comma-separated, from ours, ours-base, fa2 and fa3. The first run of FlashInfer compiles four "
            "modules, for minutes each.",
            show_default="all that are installed",
        ),
    ] = None,
    seconds: Seconds = 0.2,
    tflops: Tflops = H100.tflops,
    terabytes_per_s: TerabytesPerS = H100.terabytes_per_s,
    json_path: JsonPath = None,
) -> None:
    """Time paged_prefill.flashinfer beside FlashInfer, both through plan and run, and check each against float64."""
    try:
        suite = load_wrapper_cases(source)
    except ValueError as error:
        fail(error)
    wanted = select((case.name for case in suite), only)
    cases = [case for case in suite if case.name in wanted]
    check_geometries(cases, [page_size])

    from .measure import Trial
    from .wrapper_contenders import WRAPPER_CONTENDERS, why_backend_unavailable

    names = choose("flashinfer", contenders, list(WRAPPER_CONTENDERS), why_backend_unavailable)
    runner = Runner([WRAPPER_SUITE], Peaks(tflops, terabytes_per_s), json_path, LEGEND, isolate=len(names) > 1)
    trials = [Trial(case, page_size, Layout.LBNHC, layers, seconds, runner.run.peaks) for case in cases]
    table = CaseTable((case.name for case in cases), names, costs=wrapper_costs)
    results = runner.measure(WRAPPER_SUITE, trials, {name: WRAPPER_CONTENDERS[name] for name in names}, table)
    typer.echo(f"\n{host_table(results, names)}")
    if "ours" in names:
        typer.echo(f"\n{summary(results, names)}")
    runner.finish()
