"""Chooses the kernel and its tile sizes from the layer's shape and the hardware."""

import math
from dataclasses import dataclass

import torch

from paged_prefill.checks import check_device, check_fp8, check_kernel
from paged_prefill.geometry import FP8_DTYPES, LARGEST_HEAD, Geometry
from paged_prefill.launch import cuda_architecture, processors_of
from paged_prefill.mask import NO_RULES, Mask

WARPGROUPS, WARPGROUP_ROWS = 2, 64
MOST_SPLITS = 64
SHORT_WINDOW = 256
"""Up to here most of a long key tile would be masked. With a window of 128, short ones are a fifth faster."""
UNPAGED = 1 << 30
"""Keys that are not paged count as lying in one page of this size."""


@dataclass(frozen=True)
class Tuning:
    """Overrides for tests and experiments. None leaves a choice to the library."""

    splits: int | None = None
    """Cut every row tile's keys into this many pieces, at most one a key tile and as far as scratch allows."""
    workers: int | None = None
    """Programs of the persistent kernel."""

    def __post_init__(self) -> None:
        if self.splits is not None and not 1 <= self.splits <= MOST_SPLITS:
            raise ValueError(f"tuning.splits must be between 1 and {MOST_SPLITS}, not {self.splits}")
        if self.workers is not None and self.workers < 1:
            raise ValueError(f"tuning.workers must be at least 1, not {self.workers}")


@dataclass(frozen=True)
class Tiling:
    """Everything that specialises the kernels. A row is one (token, query head) pair of a KV head."""

    kernel: str
    group: int
    kv_heads: int
    head_size: int
    value_size: int
    page_size: int
    rows: int
    """The most rows in a work item."""
    narrow_rows: int
    """An item with no more rows than this takes a cheaper path, and is bound by memory."""
    keys: int
    """Keys in a key tile, which one step of the main loop consumes."""
    run: int
    """Consecutive keys that always lie in one page. The plan holds one offset for each run."""
    workers: int
    forced_splits: int
    windowed: bool
    open_prefix: bool
    pattern: str | None
    batch_invariant: bool
    fp8_queries: bool


def choose_tiling(
    geometry: Geometry,
    device: torch.device,
    kernel: str,
    tuning: Tuning,
    mask: Mask = NO_RULES,
    batch_invariant: bool = False,
    fp8_queries: bool = False,
) -> Tiling:
    check_kernel(kernel)
    check_device(device)
    check_fp8(geometry.cache_dtype)
    on_hopper = cuda_architecture() == 90
    if kernel == "hopper" and not on_hopper:
        raise ValueError("kernel 'hopper' needs an sm_90 GPU (H100 or H200); 'portable' runs anywhere")
    if batch_invariant and (tuning.splits or 1) > 1:
        raise ValueError("batch_invariant never splits a row's keys, so tuning.splits must be 1 or None")
    if fp8_queries:
        check_fp8(torch.float8_e4m3fn)
        if geometry.cache_dtype not in FP8_DTYPES:
            raise ValueError(f"fp8_queries needs a cache in fp8, not in {geometry.cache_dtype}")

    largest = max(geometry.head_size, geometry.value_size)
    keys = 128 if largest <= 128 else 32 if largest == LARGEST_HEAD else 64
    if kernel == "auto" and largest == LARGEST_HEAD and mask.pattern:
        kernel = "portable"  # Here the Hopper kernel's results have differed from run to run.
    if on_hopper and kernel != "portable":
        kernel, rows, narrow_rows, workers_per_processor = "hopper", WARPGROUPS * WARPGROUP_ROWS, WARPGROUP_ROWS, 1
        if largest == LARGEST_HEAD:
            rows = WARPGROUP_ROWS  # A warpgroup's registers cannot hold all their sums.
            narrow_rows = rows // 2
        if largest <= 192 and geometry.value_size <= 128 and geometry.cache_dtype == geometry.dtype:
            keys = 128
    else:
        kernel, rows, narrow_rows, workers_per_processor = "portable", 32 if largest == LARGEST_HEAD else 64, 16, 2
    if mask.window is not None and mask.window <= SHORT_WINDOW and not mask.open_prefix:
        keys = min(keys, 64)
    page_size = geometry.page_size or UNPAGED
    return Tiling(
        kernel=kernel,
        group=geometry.query_heads // geometry.kv_heads,
        kv_heads=geometry.kv_heads,
        head_size=geometry.head_size,
        value_size=geometry.value_size,
        page_size=page_size,
        rows=rows,
        narrow_rows=narrow_rows,
        keys=keys,
        run=math.gcd(page_size, keys),
        workers=tuning.workers or processors_of(device) * workers_per_processor,
        forced_splits=1 if batch_invariant else tuning.splits or 0,
        windowed=mask.window is not None,
        open_prefix=mask.open_prefix,
        pattern=mask.pattern,
        batch_invariant=batch_invariant,
        fp8_queries=fp8_queries,
    )
