"""What to time: batches described by their shapes, from the suites that ship or from a user's file."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from enum import StrEnum
from importlib.resources import files
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from .results import WRAPPER_SUITE

SUITES = ("serving", "held-out", "features", "fp8", "sparse")
FP8_FAMILIES = ("prefill", "extend", "decode")
SPARSE_BLOCK = 128
SPARSE_FEATURES = {"top_k", "picks", "cache"}
WRAPPER_FEATURES = {"alibi", "page_size"}

POSITIVE = {"window", "chunk", "open_prefix", "soft_cap", "value_size", "page_size", "top_k"}
POSITIVE |= {"item_prefix", "base_page_size"}

# Which of a case's fields and kinds go together.
NEEDS = {"scales": "cache", "open_prefix": "window", "window_limits_spans": "spans", "picks": "top_k"}
EXCLUDES = {
    "encoder": {"cache", "page_size", "shard"},
    "cross": {"window", "alibi", "shard"},
    "chunk": {"kind", "window", "spans", "shard"},
    "spans": {"kind", "open_prefix"},
    "open_prefix": {"kind"},
    "alibi": {"kind", "shard"},
    "shared": {"shard"},
    "ragged": {"page_size", "base_page_size"},
    "item_prefix": {"custom_mask"},
    "rope": {"alibi", "heavy_tiles"},
    "base_page_size": {"shared", "heavy_tiles"},
}


class Layout(StrEnum):
    """vLLM's cache layouts, outermost axis first: Layer, Block (page), Head, N (token), Content (K then V)."""

    LBNHC = "LBNHC"
    LBHNC = "LBHNC"
    LHBNC = "LHBNC"
    BLNHC = "BLNHC"
    BLHNC = "BLHNC"
    BHLNC = "BHLNC"


@dataclass(frozen=True)
class Case:
    """One batch with bf16 queries. Without the features that follow `spread`, it is plain causal attention.

    Attributes:
        name: "family/label". Summaries are by family.
        heads: query heads, KV heads, head size.
        requests: runs of like requests, each a count, the new tokens and the KV length that includes them.
        shared: groups of adjacent requests, each the first one, a count and the leading tokens whose whole pages
            they share. Groups may nest.
        spread: the standard deviation of the scores.
        kind: "per-request" makes every second request non-causal. An "encoder" has no cache and only new tokens.
            In "cross", the KV length is the encoder's.
        window: a query sees keys fewer than this many positions away.
        chunk: a query sees only its own chunk of this many tokens.
        spans: the inclusive ranges, the same in every request, whose tokens see each other.
        window_limits_spans: the window holds inside a span too.
        open_prefix: this many leading keys never leave the window (R-SWA).
        value_size: V's head size, if it is not K's.
        page_size: overrides the command's, as a hybrid model does.
        scales: an 8-bit cache has one for the "tensor", for each "head", or for each "token" and head.
        shard: the rank, the ranks and the interleave of context parallelism. The query heads are those of all ranks.
        top_k: each token and KV head attends to this many blocks of 128 keys, its own among them. A block is a page.
        picks: whether neighbouring tokens choose their blocks alike.
    """

    name: str
    heads: tuple[int, int, int]
    requests: Sequence[tuple[int, int, int]]
    shared: Sequence[tuple[int, int, int]] = ()
    spread: float = 1.0
    kind: Literal["causal", "non-causal", "per-request", "encoder", "cross"] = "causal"
    window: int | None = None
    chunk: int | None = None
    spans: Sequence[tuple[int, int]] = ()
    window_limits_spans: bool = False
    open_prefix: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    alibi: Literal["linear", "sqrt"] | None = None
    value_size: int | None = None
    page_size: int | None = None
    cache: Literal["fp8_e4m3", "fp8_e5m2", "int8"] | None = None
    scales: Literal["tensor", "head", "token"] = "tensor"
    fp8_output: bool = False
    batch_invariant: bool = False
    shard: tuple[int, int, int] | None = None
    top_k: int | None = None
    picks: Literal["independent", "correlated"] = "independent"

    def __post_init__(self) -> None:
        if min(self.heads) < 1 or self.heads[0] % self.heads[1]:
            raise ValueError("heads must be positive, and the query heads a multiple of the KV heads")
        if not 0 < self.spread < math.inf:
            raise ValueError("spread must be positive and finite")
        if not self.requests:
            raise ValueError("there are no requests")
        for count, new, length in self.requests:
            if min(count, new, length) < 1 or (new > length and self.kind != "cross"):
                raise ValueError(f"requests {[count, new, length]} need a count >= 1 and 1 <= new tokens <= KV length")
        cached = [length - new for new, length in zip(self.query_lens, self.kv_lens, strict=True)]
        for first, count, tokens in self.shared:
            if not 0 <= first < first + count <= len(cached):
                raise ValueError(f"shared {[first, count, tokens]} names requests outside 0..{len(cached) - 1}")
            if not 1 <= tokens <= (most := min(cached[first : first + count])):
                raise ValueError(f"shared {[first, count, tokens]} must cover 1 to {most} tokens, the cached ones")
        self._check_features()

    def _check_features(self) -> None:
        for name in sorted(POSITIVE & self.features):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite")
        present = self.features | {self.kind} | ({"shared"} if self.shared else set())
        for feature, needed in NEEDS.items():
            if feature in present and needed not in present:
                raise ValueError(f"{feature} needs {needed}")
        for feature, excluded in EXCLUDES.items():
            if feature in present and (clash := present & excluded):
                raise ValueError(f"{feature} cannot be combined with {min(clash)}")
        if self.top_k and (clash := present - SPARSE_FEATURES - {"causal"}):
            raise ValueError(f"top_k cannot be combined with {min(clash)}")
        if self.top_k and (self.heads[2] not in (64, 128) or self.cache == "int8"):
            raise ValueError("top_k needs a head size of 64 or 128, and a 16-bit or fp8 cache")
        if self.window_limits_spans and not self.window:
            raise ValueError("window_limits_spans needs window")
        if self.kind == "encoder" and self.query_lens != self.kv_lens:
            raise ValueError("an encoder's new tokens must equal its KV length")
        if not all(a < b for a, b in pairwise([-1, *chain(*self.spans)])):
            raise ValueError("spans must be in order and apart, each with 0 <= first < last")
        if self.shard:
            rank, ranks, interleave = self.shard
            if not 0 <= rank < ranks or interleave < 1 or self.heads[0] % (ranks * self.heads[1]):
                raise ValueError("shard needs 0 <= rank < ranks, interleave >= 1 and ranks that divide the GQA group")

    @property
    def features(self) -> set[str]:
        """The names of the fields that make this more than plain causal attention."""
        optional = (field for field in fields(self) if field.default is not MISSING)
        changed = {field.name for field in optional if getattr(self, field.name) not in (field.default, [])}
        return changed - {"shared", "spread"}

    @property
    def static_fp8(self) -> bool:
        """Whether the cache is in fp8, with static scales."""
        return self.cache in ("fp8_e4m3", "fp8_e5m2") and self.scales != "token"

    @property
    def query_lens(self) -> list[int]:
        return [new for count, new, _ in self.requests for _ in range(count)]

    @property
    def kv_lens(self) -> list[int]:
        return [length for count, _, length in self.requests for _ in range(count)]


@dataclass(frozen=True)
class WrapperCase(Case):
    """One batch for FlashInfer's wrappers, in float16.

    Attributes:
        ragged: keys and values lie in consecutive rows, and go to the wrapper that takes no pages.
        host_indptr: the index arrays but the list of pages are on the host, as an engine's scheduler leaves them.
        custom_mask: a boolean matrix for each request. It is "causal", causal within "documents" of `piece` tokens,
            or "random": each row sees half of all keys.
        item_prefix: multi-item scoring, with this many tokens before items of `piece` tokens, a delimiter included.
        rope: the kernel rotates queries and keys.
        heavy_tiles: turns skip-softmax on. Only this share of the key tiles, and a row's own, hold weight.
        base_page_size: ours also runs on a copy of the cache with pages of this size.
    """

    ragged: bool = False
    host_indptr: bool = False
    custom_mask: Literal["causal", "documents", "random"] | None = None
    item_prefix: int | None = None
    piece: int = 256
    rope: bool = False
    heavy_tiles: float | None = None
    base_page_size: int | None = None

    def _check_features(self) -> None:
        super()._check_features()
        if unserved := self.features & {field.name for field in fields(Case)} - WRAPPER_FEATURES:
            raise ValueError(f"{min(unserved)} is only for bench kernels")
        if self.alibi == "sqrt" or (self.alibi and self.heads[0].bit_count() > 1):
            raise ValueError("alibi must be linear, on a power of two of query heads")
        if self.piece < 2 or ("piece" in self.features and self.custom_mask != "documents" and not self.item_prefix):
            raise ValueError('piece must be at least 2, and needs item_prefix or a custom_mask of "documents"')
        if self.item_prefix and self.item_prefix >= min(self.kv_lens):
            raise ValueError("item_prefix must be below every KV length")
        if self.heavy_tiles is not None and not 0 <= self.heavy_tiles <= 1:
            raise ValueError("heavy_tiles must lie between 0 and 1")


AnyCase = TypeVar("AnyCase", bound=Case)


@dataclass(frozen=True)
class CaseFile(Generic[AnyCase]):
    __pydantic_config__ = {"extra": "forbid", "strict": True}  # noqa: RUF012

    cases: list[AnyCase]
    about: str = ""

    def __post_init__(self) -> None:
        if not self.cases:
            raise ValueError("there are no cases")
        [(name, count)] = Counter(case.name for case in self.cases).most_common(1)
        if count > 1:
            raise ValueError(f"{count} cases are named {name!r}")


def shipped(suite: str) -> list[dict[str, Any]]:
    """The fields of each case in one of the package's own files."""
    return json.loads(files(__package__).joinpath(f"{suite}.json").read_bytes())["cases"]


def load_cases(source: str) -> list[Case]:
    """The cases of a shipped suite, or of the JSON file at that path. Raises a one-line ValueError."""
    if source == "fp8":
        return [replace(case, cache="fp8_e4m3") for case in load_cases("serving") if case.name.startswith(FP8_FAMILIES)]
    if source in SUITES:
        return [Case(**entry) for entry in shipped(source)]
    return _read(source, Case, SUITES)


def load_wrapper_cases(source: str) -> list[WrapperCase]:
    """As `load_cases`, for FlashInfer's wrappers."""
    if source == WRAPPER_SUITE:
        return [WrapperCase(**entry) for entry in shipped(source)]
    return _read(source, WrapperCase, [WRAPPER_SUITE])


def _read(source: str, kind: type[AnyCase], suites: Sequence[str]) -> list[AnyCase]:
    try:
        text = Path(source).read_text(encoding="utf-8-sig")
        return TypeAdapter(CaseFile[kind]).validate_json(text).cases  # type: ignore[valid-type]
    except OSError as error:
        raise ValueError(f"{source}: {error.strerror} (built in: {', '.join(suites)})") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: not UTF-8 text") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join(filter(None, [source, where, cause]))) from error
