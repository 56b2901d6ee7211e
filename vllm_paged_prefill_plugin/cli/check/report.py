"""What `check` finds, as the content of a `--json` file and as text."""

from dataclasses import dataclass, field

from ..tables import markdown

LEGEND = "Errors are relative, against float64 on random data."
ON_GPU = "Times are microseconds a layer, in a CUDA graph."
ON_CPU = "By default, an H100 or H200 would run the hopper kernel."


@dataclass
class Measurement:
    step: str
    error: float
    error_limit: float
    us: float | None = None
    stock: str | None = None
    stock_us: float | None = None
    stock_error: float | None = None

    @property
    def correct(self) -> bool:
        return self.error <= self.error_limit

    def cells(self) -> list[str]:
        cells = [self.step, f"{self.error:.1e}", f"{self.error_limit:.1e}", "pass" if self.correct else "FAIL"]
        if self.us is None:
            return cells
        if self.stock is None or self.stock_us is None:
            return [*cells, f"{self.us:.1f}", "none", "", "", ""]
        stock = [self.stock, f"{self.stock_us:.1f}", f"{self.stock_error:.1e}", f"{self.stock_us / self.us:.2f}"]
        return [*cells, f"{self.us:.1f}", *stock]


@dataclass
class Finding:
    """One kind of layer. Without a `kernel` or a `fault`, it is left to a kernel that is not this backend's."""

    description: str
    layers: list[str]
    kernel: str | None = None
    fault: str | None = None
    measurements: list[Measurement] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.fault) or not all(measurement.correct for measurement in self.measurements)

    def heading(self) -> str:
        if not self.layers:
            return self.description
        count = f"{len(self.layers)} layers from" if len(self.layers) > 1 else "Layer"
        return f"{count} {self.layers[0]}: {self.description}"

    def outcome(self) -> str:
        if self.fault:
            return f"FAIL: {self.fault}"
        if not self.kernel:
            return "Not affected by the choice of this backend."
        rows = [measurement.cells() for measurement in self.measurements]
        headings = ["step", "error", "limit", "verdict", "time", "stock", "its time", "its error", "speed-up"]
        return f"Supported, by the {self.kernel} kernel.\n\n{markdown(headings[: len(rows[0])], rows)}"


@dataclass
class Report:
    model: str
    device: str = ""
    kinds: list[Finding] = field(default_factory=list)
    passed: bool | None = None

    def fault(self) -> str | None:
        if failed := sum(kind.failed for kind in self.kinds):
            return f"{failed} of {len(self.kinds)} kinds of layer"
        return None if any(kind.kernel for kind in self.kinds) else "no layer of this model would use this backend"
