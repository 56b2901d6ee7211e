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
from .cases import Case, Layout, WrapperCase
from .launch import Contender, Launch
from .results import Peaks, Result, Timing
from .sparse_batch import SparseBatch
from .wrapper_batch import WrapperBatch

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


def eager_us(call: Callable[[], object]) -> tuple[float, float]:
    """The time until a call on an idle GPU returns, and until the GPU has done its work too."""
    returned, done = [], []
    torch.cuda.synchronize()
    for _ in range(HOST_CALLS):
        start = time.perf_counter()
        call()
        returned.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        done.append(time.perf_counter() - start)
    return 1e6 * median(returned), 1e6 * median(done)


def scratch_mib(call: Callable[[], object]) -> float:
    """The most memory that a call allocates at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


class Entry:
    """A launch captured and checked. The check reads what the graph wrote, since the graph is what gets timed."""

    def __init__(self, batch: Batch, launch: Launch) -> None:
        self.launch, self.limit = launch, launch.error_limit(batch)
        # Dense contenders are given their scratch beforehand.
        self.scratch_mib = scratch_mib(launch.layers[0]) if batch.case.top_k else None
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
        plan_done_us = None
        if self.launch.eager_plan:  # Last, since planning again may free what the graph reads.
            plan_host_us, plan_done_us = eager_us(self.launch.eager_plan)
        return Timing(
            us, host_us, self.error, "; ".join(self.launch.notes), plan_us, plan_host_us, self.limit,
            plan_done_us, self.launch.skipped, self.scratch_mib,
        )  # fmt: skip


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
            batch = self._batch()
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

    def _batch(self) -> Batch:
        if isinstance(self.case, WrapperCase):
            return WrapperBatch(self.case, self.page_size, layers=self.layers)
        return (SparseBatch if self.case.top_k else Batch)(self.case, self.page_size, self.layout, layers=self.layers)


@cache
def _larger_than_l2() -> Tensor:
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.zeros(4 * l2_bytes // torch.float32.itemsize, dtype=torch.float32, device="cuda")
