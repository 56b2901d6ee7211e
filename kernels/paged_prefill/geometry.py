"""What stays the same from step to step: the shape of a layer, and the largest batch."""

from dataclasses import dataclass

import torch

LARGEST_HEAD = 512
HEAD_SIZES = (*range(32, 257, 8), LARGEST_HEAD)
DTYPES = (torch.bfloat16, torch.float16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
QUANTISED_DTYPES = (*FP8_DTYPES, torch.int8)
PAGE_MULTIPLE = 16
"""The Hopper kernel loads pages that are a multiple of this with TMA, and any others row by row."""

# The planner ranks row tiles by comparing all pairs, which stays small beside attention up to these sizes.
MOST_REQUESTS = 1 << 14
MOST_TOKENS = 1 << 21
LONGEST_CONTEXT = 1 << 24


@dataclass(frozen=True)
class Geometry:
    """The shape of an attention layer and of its pages."""

    query_heads: int
    kv_heads: int
    head_size: int
    page_size: int | None
    """None if keys are not paged, and each request's lie in consecutive rows."""
    dtype: torch.dtype
    value_size: int = 0
    """Left out, it is `head_size`."""
    cache_dtype: torch.dtype = None  # type: ignore[assignment]
    """Left out, it is `dtype`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        object.__setattr__(self, "cache_dtype", self.cache_dtype or self.dtype)
        for name, size in ("head_size", self.head_size), ("value_size", self.value_size):
            if size not in HEAD_SIZES:
                raise ValueError(f"{name} must be a multiple of 8 from 32 to 256, or {LARGEST_HEAD}, not {size}")
        if (self.head_size == LARGEST_HEAD) != (self.value_size == LARGEST_HEAD):
            raise ValueError(f"if head_size or value_size is {LARGEST_HEAD}, both must be")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be bfloat16 or float16, not {self.dtype}")
        if self.cache_dtype not in (self.dtype, *QUANTISED_DTYPES):
            raise ValueError(f"cache_dtype must be one of {(self.dtype, *QUANTISED_DTYPES)}, not {self.cache_dtype}")
        if self.page_size is not None and self.page_size <= 0:
            raise ValueError(f"page_size must be positive, not {self.page_size}")
        if min(self.query_heads, self.kv_heads) <= 0 or self.query_heads % self.kv_heads:
            raise ValueError(
                f"query_heads ({self.query_heads}) must be a positive multiple of kv_heads ({self.kv_heads})"
            )


@dataclass(frozen=True)
class Limits:
    """The most requests and query tokens in a step, and the longest KV length. They size the buffers."""

    requests: int
    tokens: int
    context: int

    def __post_init__(self) -> None:
        for name, most in ("requests", MOST_REQUESTS), ("tokens", MOST_TOKENS), ("context", LONGEST_CONTEXT):
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"limits.{name} must be between 1 and {most}, not {getattr(self, name)}")
