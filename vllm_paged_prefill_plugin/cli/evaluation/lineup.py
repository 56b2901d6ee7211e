"""Which engines an evaluation starts, and what each is to be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_paged_prefill_plugin import BACKEND_NAME

TRANSFORMERS = "Transformers"
UNSHARED = f"{BACKEND_NAME}, sharing off"
PASSES = ("prefill", "decode", "greedy", "passkeys")


@dataclass(frozen=True)
class Entrant:
    name: str
    backend: str
    arguments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """This backend's own."""
    environment: dict[str, str] = field(default_factory=dict)
    passes: Sequence[str] = PASSES
    yardstick: str | None = None
    """The stock engine whose distance from the baseline says how far this one may lie."""
    lossy: bool = False
    """Without a yardstick, it is held to a budget of perplexity."""


def stock_entrants(baseline: str | None, second: str | None, on_gpu: bool) -> list[Entrant]:
    """The baseline, and a second engine whose distance from it is the noise."""
    if not on_gpu:
        if baseline or second:
            raise ValueError(f"{baseline or second} needs a GPU. Without one, leave the baseline to {TRANSFORMERS}")
        exact = Entrant(f"{TRANSFORMERS}, float32", TRANSFORMERS, {"dtype": "float32"})
        return [exact, Entrant(TRANSFORMERS, TRANSFORMERS)]
    names = [(baseline or "FLASH_ATTN").upper(), (second or "TRITON_ATTN").upper()]
    if names[0] == names[1] or BACKEND_NAME in names:
        raise ValueError(f"--baseline and --second must be two different stock backends, not {' and '.join(names)}")
    return [Entrant(name, name) for name in names]


def our_entrants(
    second: Entrant, layouts: Sequence[str], cache_types: Sequence[str], fp8_queries: bool, factors: Sequence[float]
) -> list[Entrant]:
    """Also the stock engines that are the yardsticks of 8-bit caches."""

    def ours(variant: str, **fields: Any) -> Entrant:
        return Entrant(f"{BACKEND_NAME}, {variant}", BACKEND_NAME, **fields)

    entrants = [
        Entrant(BACKEND_NAME, BACKEND_NAME, yardstick=second.name),
        Entrant(UNSHARED, BACKEND_NAME, settings={"share_prefixes": False}, passes=["decode"]),
    ]
    for layout in dict.fromkeys(layouts):
        entrants.append(ours(layout, environment={"VLLM_KV_CACHE_LAYOUT": layout}, yardstick=second.name))
    if fp8_queries and not cache_types:
        raise ValueError("--fp8-queries needs --kv-cache-dtype")
    for cache_type in dict.fromkeys(cache_types):
        arguments, twin = {"kv_cache_dtype": cache_type}, None
        if second.backend != TRANSFORMERS:
            entrants.append(Entrant(twin := f"{second.name}, {cache_type} cache", second.backend, arguments))
        lossy = {"arguments": arguments, "yardstick": twin, "lossy": True}
        entrants.append(ours(f"{cache_type} cache", **lossy))
        if fp8_queries:
            entrants.append(ours(f"{cache_type} cache and queries", settings={"fp8_queries": True}, **lossy))
    for factor in dict.fromkeys(factors):
        entrants.append(ours(f"skip-softmax {factor:g}", settings={"skip_softmax": factor}, lossy=True))
    return entrants
