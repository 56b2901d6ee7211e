"""The kernels' results as tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean

from ..tables import Table, cell, markdown
from .results import OURS_BASE, OURS_FP8, STOCK_PEERS, Result

Column = tuple[str, str, Callable[[Result], float | None]]  # heading, format, value
Costs = Callable[[Sequence[str], str], list[Column]]  # from the contenders and the subject


def dense_costs(contenders: Sequence[str], subject: str) -> list[Column]:
    columns = [
        *_errors(contenders, subject),
        ("fa4 error", ".1e", _figure("fa4", "error")),
        ("plan", ".1f", _figure(subject, "plan_us")),
        ("plan host", ".0f", _figure(subject, "plan_host_us")),
        ("host", ".0f", _figure(subject, "host_us")),
        ("fa3 host", ".0f", _figure("fa3", "host_us")),
    ]
    absent = tuple(name for name in STOCK_PEERS if name not in contenders)
    return [column for column in columns if not column[0].startswith(absent)]


def sparse_costs(contenders: Sequence[str], subject: str) -> list[Column]:
    return [
        *_errors(contenders, subject),
        ("scratch MiB", ".1f", _figure(subject, "scratch_mib")),
        ("stock scratch", ".1f", _stock_figure("scratch_mib")),
        ("host", ".0f", _figure(subject, "host_us")),
    ]


def wrapper_costs(contenders: Sequence[str], subject: str) -> list[Column]:
    return [("skipped", ".0%", _figure(subject, "skipped")), *_errors(contenders, subject)]


class CaseTable:
    """A row for each case: every contender's time, then the figures of `subject`."""

    def __init__(
        self, cases: Iterable[str], contenders: Sequence[str], subject: str = "ours", costs: Costs = dense_costs
    ) -> None:
        self.contenders = contenders
        self.columns = _standing(contenders, subject) + costs(contenders, subject) if subject in contenders else []
        figures = ["floor", *contenders, *(heading for heading, _, _ in self.columns)]
        self.table = Table(["case", *figures], ([case, *["0.0e-00"] * len(figures)] for case in cases))

    def header(self) -> str:
        return self.table.header()

    def row(self, result: Result) -> str:
        times = (_time(result, name) for name in self.contenders)
        figures = (cell(value(result), spec) for _, spec, value in self.columns)
        return self.table.row(result.case, f"{result.floor_us:.1f}", *times, *figures)


def brief_table(results: Sequence[Result], subject: str = "ours") -> str:
    """A row for each case: `subject` beside the fastest stock peer alone."""
    lossy = [OURS_FP8] if any(OURS_FP8 in result.contenders for result in results) else []
    speedups = [_speedup("vs stock", subject, STOCK_PEERS), *_fp8_speedup(lossy, subject)]
    columns = [*speedups, _floor_share(subject), *_errors(lossy, subject)]
    rows = []
    for result in results:
        own = (_time(result, name) for name in [subject, *lossy])
        stock = result.fastest(*STOCK_PEERS) or "", cell(result.time(*STOCK_PEERS), ".1f")
        rows.append([result.case, *own, *stock, *(cell(value(result), spec) for _, spec, value in columns)])
    headings = ["case", subject, *lossy, "fastest stock", "its time", *(heading for heading, _, _ in columns)]
    return markdown(headings, rows)


def host_table(results: Sequence[Result], contenders: Sequence[str]) -> str:
    """A row for each case: the host's time for each contender's `plan`, its time to completion, and that for `run`."""
    fields = {"plan host": "plan_host_us", "plan done": "plan_done_us", "run host": "host_us"}
    names = [name for name in contenders if name != OURS_BASE]
    columns = {f"{name} {label}": _figure(name, field) for label, field in fields.items() for name in names}
    rows = [[result.case, *(cell(value(result), ".0f") for value in columns.values())] for result in results]
    return markdown(["case", *columns], rows)


def summary(results: Sequence[Result], contenders: Sequence[str], subject: str = "ours") -> str:
    """The means and the worst case of `subject`, and again beside those of fp8 queries on the cases that ran both."""
    paragraphs = [family_table(results, contenders, subject), worst_case(results, subject)]
    both = [result for result in results if OURS_FP8 in result.contenders]
    for name in (subject, OURS_FP8) if both and _beside_fp8(contenders, subject) else ():
        mean = _mean([result.speedup(name, *STOCK_PEERS) for result in both], ".2f") or "unknown"
        paragraphs.append(f"On fp8 caches with static scales, the mean of {name} is {mean}. {worst_case(both, name)}")
    return "\n\n".join(paragraphs)


def family_table(results: Sequence[Result], contenders: Sequence[str], subject: str = "ours") -> str:
    """Geometric means of the speed-ups of `subject`, by family and overall. A mean that misses some cases says so."""
    families: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        families[result.family].append(result)
    columns = _standing(contenders, subject)
    extremes = [_speedup("vs stock", subject, STOCK_PEERS), *_fp8_speedup(contenders, subject)]

    rows = []
    for family, members in [*families.items(), ("all", results)]:
        means = (_mean([value(result) for result in members], spec) for _, spec, value in columns)
        worst = (cell(min(filter(None, map(value, members)), default=None), spec) for _, spec, value in extremes)
        rows.append([family, str(len(members)), *means, *worst])
    headings = [*(heading for heading, _, _ in columns), *(f"worst {heading}" for heading, _, _ in extremes)]
    return markdown([f"{subject}, by family", "cases", *headings], rows)


def worst_case(results: Iterable[Result], subject: str = "ours") -> str:
    """A sentence that names the case in which `subject` does worst against the stock peers."""
    known = [(speedup, result) for result in results if (speedup := result.speedup(subject, *STOCK_PEERS))]
    if not known:
        return f"No case has a time from both {subject} and a stock peer."
    speedup, result = min(known, key=lambda pair: pair[0])
    return f"The worst case is {result.case}, at {speedup:.2f} times the speed of {result.fastest(*STOCK_PEERS)}."


def _standing(contenders: Sequence[str], subject: str) -> list[Column]:
    return [*_speedups(contenders, subject), *_fp8_speedup(contenders, subject), _floor_share(subject)]


def _floor_share(subject: str) -> Column:
    return "of floor", ".0%", lambda result: _ratio(result.floor_us, result.time(subject))


def _errors(contenders: Sequence[str], subject: str) -> list[Column]:
    lossy = [("fp8 error", ".1e", _figure(OURS_FP8, "error"))] if _beside_fp8(contenders, subject) else []
    return [("error", ".1e", _figure(subject, "error")), *lossy, ("stock error", ".1e", _stock_figure("error"))]


def _figure(name: str, field: str) -> Callable[[Result], float | None]:
    return lambda result: getattr(result.timings[name], field) if name in result.timings else None


def _stock_figure(field: str) -> Callable[[Result], float | None]:
    return lambda result: getattr(result.timings[name], field) if (name := result.fastest(*STOCK_PEERS)) else None


def _speedup(heading: str, subject: str, rivals: Sequence[str]) -> Column:
    return heading, ".2f", lambda result: result.speedup(subject, *rivals)


def _fp8_speedup(contenders: Sequence[str], subject: str) -> list[Column]:
    return [_speedup("fp8 vs stock", OURS_FP8, STOCK_PEERS)] if _beside_fp8(contenders, subject) else []


def _beside_fp8(contenders: Sequence[str], subject: str) -> bool:
    return OURS_FP8 in contenders and subject != OURS_FP8


def _speedups(contenders: Sequence[str], subject: str) -> list[Column]:
    rivals = {"vs stock": STOCK_PEERS, "vs fa3": ["fa3"], "vs cascade": ["cascade"], "vs msa": ["msa"]}
    rivals["vs base"] = [OURS_BASE]
    return [_speedup(heading, subject, names) for heading, names in rivals.items() if set(names) & set(contenders)]


def _mean(values: Sequence[float | None], spec: str) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return ""
    coverage = f" ({len(known)} of {len(values)})" if len(known) < len(values) else ""
    return format(geometric_mean(known), spec) + coverage


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _time(result: Result, name: str) -> str:
    return "failed" if name in result.faults else cell(result.time(name), ".1f")
