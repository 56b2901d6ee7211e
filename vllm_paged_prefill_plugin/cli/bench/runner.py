"""What the commands that time kernels have in common: choosing contenders, and running trials into a table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ..options import fail, save
from .cases import Case
from .options import require_gpu
from .results import Peaks, Result, Run
from .tables import CaseTable

if TYPE_CHECKING:
    from .launch import Contender
    from .measure import Trial


def is_ours(contender: str) -> bool:
    return contender.startswith("ours")


def check_geometries(cases: Iterable[Case], page_sizes: Iterable[int]) -> None:
    from .step import geometry_of

    for case, page_size in product(cases, page_sizes):
        try:
            geometry_of(case, page_size)
        except ValueError as error:
            fail(f"{case.name}: {error}")


def choose(
    command: str,
    listed: str | None,
    known: Sequence[str],
    why_unavailable: Callable[[str], str | None],
    unless_listed: Collection[str] = (),
) -> list[str]:
    """The contenders that `--contenders` lists, or else all that can run here."""
    defaults = [name for name in known if name not in unless_listed]
    names = defaults if listed is None else [name.strip() for name in listed.split(",")]
    if unknown := [name for name in names if name not in known]:
        fail(f"unknown contender {unknown[0]!r} for these cases: choose from {', '.join(known)}")
    require_gpu(command)

    chosen = []
    for name in dict.fromkeys(names):
        if not (reason := why_unavailable(name)):
            chosen.append(name)
        elif listed is None:
            typer.echo(f"leaving out {name}: {reason}", err=True)
        else:
            fail(f"{name} cannot run: {reason}")
    return chosen


class Runner:
    """Prints and saves each result as it arrives.

    With `isolate` it measures in another process. A lone contender has no others to take down with it, and starts
    sooner without.
    """

    def __init__(self, suites: Iterable[str], peaks: Peaks, json_path: Path | None, legend: str, isolate: bool) -> None:
        import torch
        import triton

        from .measure import Trial
        from .worker import Worker

        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        self.run = Run(torch.cuda.get_device_name(), versions, peaks, {name: [] for name in suites})
        self._json_path = json_path
        save(self.run, json_path)
        typer.echo(f"{self.run.gpu}\n{legend}")
        self._measure = Worker().run if isolate else Trial.run

    def measure(
        self, suite: str, trials: Iterable[Trial], contenders: Mapping[str, Contender], table: CaseTable
    ) -> list[Result]:
        typer.echo(f"\n{table.header()}")
        results = []
        for trial in trials:
            try:
                result = self._measure(trial, contenders)
            except (MemoryError, ChildProcessError) as error:
                fail(f"{trial.case.name}: {error}", code=1)
            results.append(result)
            self.run.suites[suite].append(result)
            save(self.run, self._json_path)
            typer.echo(table.row(result))
            for name, fault in result.faults.items():
                typer.echo(f"{name} on {result.case}: {fault if is_ours(name) else fault.splitlines()[-1]}", err=True)
        return results

    def finish(self) -> None:
        if failed := [r.case for results in self.run.suites.values() for r in results if any(map(is_ours, r.faults))]:
            fail(f"our kernels failed on {', '.join(dict.fromkeys(failed))}", code=1)
