"""Turns the `--json` files of `bench kernels` and `bench flashinfer` into the tables and the chart of performance.md.

    python -m docs.report results.json --chart docs/speedup.svg

Only the chart needs matplotlib, which is not a dependency of the package.
"""

from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from vllm_paged_prefill_plugin.cli.bench.results import STOCK_PEERS, WRAPPER_SUITE, Result, Run
from vllm_paged_prefill_plugin.cli.bench.tables import (
    CaseTable,
    Costs,
    brief_table,
    dense_costs,
    host_table,
    sparse_costs,
    summary,
    wrapper_costs,
)
from vllm_paged_prefill_plugin.cli.options import fail

# Their cases differ in which peers apply, so a column for each peer would be mostly empty.
BRIEF_SUITES = ("features", "fp8")

# Mid-tones on a transparent ground, legible on both white and near-black pages.
INK = "#768390"
FAMILY_COLOURS = ["#3b82d6", "#1f9e89", "#b8860b", "#a26be0", "#e0603a"]


def main(
    files: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="Results from one kind of GPU.")],
    chart: Annotated[Path | None, typer.Option(help="Draw the first table's speed-ups into this SVG file.")] = None,
) -> None:
    """Print Markdown tables for each suite, page size and layout."""
    runs = [read(file) for file in files]
    if len(gpus := {run.gpu for run in runs}) > 1:
        fail(f"the files come from different GPUs: {', '.join(sorted(gpus))}")
    sections = defaultdict(list)
    for run in runs:
        for suite, results in run.suites.items():
            for result in results:
                sections[f"{suite} cases, page size {result.page_size}, layout {result.layout}"].append(result)
    if not sections:
        fail("the files hold no results")

    for title, results in sections.items():
        contenders = list(dict.fromkeys(name for result in results for name in result.contenders))
        suite = title.split()[0]
        if suite in BRIEF_SUITES:
            contenders, cases = list({*contenders, *STOCK_PEERS} - {"fa3", "cascade"}), brief_table(results)
        else:
            table = CaseTable((result.case for result in results), contenders, costs=costs_of(suite, results))
            cases = "\n".join([table.header(), *map(table.row, results)])
        if suite == WRAPPER_SUITE:
            cases += f"\n\n{host_table(results, contenders)}"
        heading = f"### {title[0].upper()}{title[1:]}"
        print(heading, summary(results, contenders), f"{cases}\n", sep="\n\n")
    if chart:
        title, results = next(iter(sections.items()))
        draw(results, f"{runs[0].gpu}: {title}", chart)


def costs_of(suite: str, results: list[Result]) -> Costs:
    """A file of cases has any name, but only block-sparse calls report their scratch."""
    if suite == WRAPPER_SUITE:
        return wrapper_costs
    sparse = any(timing.scratch_mib is not None for result in results for timing in result.timings.values())
    return sparse_costs if sparse else dense_costs


def read(file: Path) -> Run:
    try:
        return TypeAdapter(Run).validate_json(file.read_bytes())
    except ValidationError:
        fail(f"{file} was not written by `bench kernels --json` or `bench flashinfer --json`")


def draw(results: list[Result], title: str, path: Path) -> None:
    """A bar for each case, from 1 to its speed-up over the fastest stock peer, so that losses point left."""
    families: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        speedup = result.speedup("ours", *STOCK_PEERS) or fail(f"{result.case} has no speed-up to draw")
        families[result.family][result.case.partition("/")[2] or result.case] = speedup
    peers = [name for name in STOCK_PEERS if any(name in result.timings for result in results)]

    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        fail("--chart needs matplotlib")

    inked = ["text.color", "axes.labelcolor", "xtick.color", "ytick.color", "axes.edgecolor"]
    matplotlib.rcParams.update(dict.fromkeys(inked, INK) | {"svg.hashsalt": "", "font.size": 10})
    figure = Figure(figsize=(8, 1.1 + 0.21 * (len(results) + 1.5 * len(families))), layout="constrained")
    axes = figure.subplots()

    row, ticks = 0.0, {}
    for (family, speedups), colour in zip(families.items(), cycle(FAMILY_COLOURS)):
        heading = f"{family}: {geometric_mean(speedups.values()):.2f}x"
        axes.annotate(heading, (1, row), (4, 0), textcoords="offset points", va="center", color=colour, weight="bold")
        for label, speedup in speedups.items():
            row += 1
            ticks[row] = label
            axes.barh(row, speedup - 1, left=1, height=0.7, color=colour)
            axes.annotate(f"{speedup:.2f}", (max(speedup, 1), row), (4, 0), textcoords="offset points", va="center")
        row += 1.5

    values = [speedup for speedups in families.values() for speedup in speedups.values()]
    axes.set_xscale("log")
    axes.set_xticks([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16], minor=False)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.minorticks_off()
    axes.set(xlim=(0.95 * min(1, *values), 1.25 * max(1, *values)), ylim=(row - 0.7, -0.8))
    axes.set_xlabel(f"speed-up over the fastest of {', '.join(peers)}; geometric means in bold")
    axes.set_title(title, fontsize=10)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.savefig(path, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
