"""What `bench kernels` and `bench flashinfer` find, as plain records that need no GPU to read."""

from dataclasses import dataclass, field

STOCK_PEERS = ("fa2", "fa3", "fa4", "triton", "flashinfer", "m3-token", "m3-tiled", "m3-decode")
OURS_FP8 = "ours-fp8"
OURS_BASE = "ours-base"
WRAPPER_SUITE = "flashinfer"

# Rounding the probabilities and the output to bf16 costs about 2.5e-3. Losing 64 keys of 100,000 costs 2.5e-2.
TOLERANCE = 1e-2
# The most that rounding to e4m3's three fraction bits changes a value. The root mean square is 2.7e-2.
E4M3_ROUNDING = 2**-4


@dataclass(frozen=True)
class Peaks:
    """The best bf16 matrix product and streaming read that a GPU sustains."""

    tflops: float
    terabytes_per_s: float


H100 = Peaks(tflops=790, terabytes_per_s=3.1)


@dataclass(frozen=True)
class Timing:
    """One contender on one batch. Times are medians: `us` and `host_us` for a layer, the plan's for a step."""

    us: float
    host_us: float
    error: float
    note: str = ""
    plan_us: float | None = None
    plan_host_us: float | None = None
    error_limit: float = TOLERANCE
    plan_done_us: float | None = None  # from the call until the GPU has finished
    skipped: float | None = None
    scratch_mib: float | None = None

    @property
    def correct(self) -> bool:
        return self.error <= self.error_limit


@dataclass(frozen=True)
class Result:
    """Every contender on one batch. A contender that has no way to run the batch appears in neither mapping."""

    case: str
    page_size: int  # the command's, which a case may override
    layout: str
    floor_us: float
    timings: dict[str, Timing]
    crashes: dict[str, str] = field(default_factory=dict)  # tracebacks

    @property
    def family(self) -> str:
        return self.case.partition("/")[0]

    @property
    def contenders(self) -> list[str]:
        return [*self.timings, *self.crashes]

    @property
    def faults(self) -> dict[str, str]:
        """What went wrong, for each contender that crashed or gave a wrong answer."""
        wrong = {name: timing for name, timing in self.timings.items() if not timing.correct}
        return self.crashes | {name: f"wrong output, relative error {t.error:.1e}" for name, t in wrong.items()}

    def fastest(self, *names: str) -> str | None:
        """The fastest among those of `names` that ran and were right."""
        right = (name for name, timing in self.timings.items() if name in names and timing.correct)
        return min(right, key=lambda name: self.timings[name].us, default=None)

    def time(self, *names: str) -> float | None:
        return self.timings[name].us if (name := self.fastest(*names)) else None

    def speedup(self, subject: str, *rivals: str) -> float | None:
        """How many times as fast `subject` is as the fastest of `rivals`."""
        own, best = self.time(subject), self.time(*rivals)
        return best / own if own and best else None


@dataclass(frozen=True)
class Run:
    """The content of a `--json` file."""

    gpu: str
    versions: dict[str, str]
    peaks: Peaks
    suites: dict[str, list[Result]]
