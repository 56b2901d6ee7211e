"""Check and time contenders on a batch, under like conditions."""

import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle, islice
from statistics import median

import torch
from torch import Tensor

from .batch import Batch
from .cases import Case, Layout
from .launch import Contender, Launch
from .results import Peaks, Result, Timing

MIN_TURNS, MAX_TURNS = 5, 25
HOST_CALLS = 15
PLANS_PER_GRAPH = 8


@dataclass
class Graph:
    """Calls captured in a CUDA graph, and the GPU time that one of them took in each timed replay."""

    calls: Sequence[Callable[[], object]]
    samples_us: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Compile outside the capture. Every call runs, as layers can differ in alignment.
        for call in self.calls:
            call()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            for call in self.calls:
                call()

    def replay(self) -> None:
        self._graph.replay()

    def sample(self) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay settles the clocks for this load, and keeps the GPU busy while the timed one is queued.
        self.replay()
        # Reading evicts the L2 cache without leaving dirty lines for the timed kernels to write back.
        _larger_than_l2().sum()
        start.record()
        self.replay()
        end.record()
        end.synchronize()
        self.samples_us.append(1e3 * start.elapsed_time(end) / len(self.calls))

    def gpu_us(self) -> float:
        return median(self.samples_us)

    def host_us(self) -> float:
        """The time that an eager call holds the host, with room in the GPU's queue."""
        spans = []
        for call in islice(cycle(self.calls), HOST_CALLS):
            start = time.perf_counter()
            call()
            spans.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        return 1e6 * median(spans)


class Entry:
    """A launch captured and checked. The check reads what the graph wrote, since the graph is what gets timed."""

    def __init__(self, batch: Batch, launch: Launch) -> None:
        self.note, self.limit = "; ".join(launch.notes), launch.error_limit(batch)
        self.plan = Graph([launch.plan] * PLANS_PER_GRAPH) if launch.plan else None
        self.layers = Graph(launch.layers)
        batch.poison_outputs()
        self.layers.replay()
        self.error = batch.error(launch.context_only)

    def sample(self) -> None:
        if self.plan:
            self.plan.sample()
        self.layers.sample()

    def timing(self) -> Timing:
        plan_us, plan_host_us = (self.plan.gpu_us(), self.plan.host_us()) if self.plan else (None, None)
        us, host_us = self.layers.gpu_us(), self.layers.host_us()
        return Timing(us, host_us, self.error, self.note, plan_us, plan_host_us, self.limit)


@dataclass(frozen=True)
class Trial:
    """A case, and the conditions to measure it under."""

    case: Case
    page_size: int
    layout: Layout
    layers: int | None
    seconds: float
    peaks: Peaks

    def run(self, contenders: Mapping[str, Contender], announce: Callable[[str], object] = lambda name: None) -> Result:
        """Time the contenders in rotating turns for about `seconds`. One that raises is recorded and left out.

        `announce` hears a contender's name before any of its kernels run, so that a fault can be laid at its door.
        """
        try:
            batch = Batch(self.case, self.page_size, self.layout, layers=self.layers)
        except torch.OutOfMemoryError as error:
            raise MemoryError("it does not fit in the GPU's free memory") from error

        order: deque[tuple[str, Entry]] = deque()
        crashes = {}
        for name, contender in contenders.items():
            announce(name)
            try:
                order += [(name, Entry(batch, launch)) for launch in contender(batch)]
            except Exception:
                crashes[name] = traceback.format_exc().strip()
                torch.cuda.synchronize()  # Raises if the context is lost, and then no other contender can run either.

        deadline = time.perf_counter() + self.seconds
        for turn in range(MAX_TURNS):
            if turn >= MIN_TURNS and time.perf_counter() > deadline:
                break
            for name, entry in order:
                announce(name)
                entry.sample()
            order.rotate()

        timings: dict[str, list[Timing]] = {name: [] for name in contenders}
        for name, entry in order:
            announce(name)
            timings[name].append(entry.timing())
        best = {name: min(group, key=lambda t: (not t.correct, t.us)) for name, group in timings.items() if group}
        return Result(self.case.name, self.page_size, self.layout, batch.floor_us(self.peaks), best, crashes)


@cache
def _larger_than_l2() -> Tensor:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.zeros(4 * l2_bytes // torch.float32.itemsize, dtype=torch.float32, device="cuda")
