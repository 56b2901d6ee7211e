"""A seeded sample of sizes, layouts and variants: every entry point against the reference, and against FlashInfer.

Each case is one kernel variant for pages and one for rows, and on a GPU each costs seconds of compilation.
"""

import math
import random
from dataclasses import dataclass, field, replace

import pytest
import torch
from steps import FORMS, OFFSETS, Step, assert_agree, assert_close, capture, int32, workspace
from torch import bfloat16, float16
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from paged_prefill import flashinfer

BATCHES, LENGTHS, QUERIES = (12, 17, 128), (54, 97, 512, 2048), (17, 37, 127, 577)
MHA, GQA = (4, 4), (32, 4)
CAUSAL, ALIBI, ROPE = {"causal": True}, {"pos_encoding_mode": "ALIBI"}, {"pos_encoding_mode": "ROPE_LLAMA"}


@dataclass(frozen=True)
class Case:
    name: str
    page_size: int
    heads: tuple
    head_size: int
    options: dict = field(default_factory=dict)
    pattern: str | None = None
    dtype: torch.dtype = float16
    kv_dtype: torch.dtype | None = None
    offsets: bool = False
    sinks: bool = False
    skips: bool = False

    def step(self, device, seed, shuffle=0, causal_fit=False):
        """Layouts and batch sizes go round with the seed. `shuffle` gives the same requests' sizes in another order."""
        draw, on_gpu = random.Random(f"{self.name} {seed}"), device.type == "cuda"
        batch = BATCHES[seed % 3] if on_gpu else 2
        lengths = draw.choices(LENGTHS if on_gpu else (7, 54, 97), k=batch)
        fitting = [[n for n in QUERIES if n <= length or not causal_fit] for length in lengths]
        sizes = [(draw.choice(some if on_gpu else (1, 5, 17)), n) for some, n in zip(fitting, lengths, strict=True)]
        random.Random(shuffle).shuffle(sizes)
        options = dict(self.options)
        heads, head_size = (self.heads, self.head_size) if on_gpu else ((2, 1), 64)
        if self.offsets:
            options |= {name: int32(draw.choices(range(5000, 5040), k=batch), device).roll(shuffle) for name in OFFSETS}
        if options.get("pos_encoding_mode") == "ALIBI":
            options["alibi_slopes"] = torch.logspace(-8 / heads[0], -8, heads[0], base=2, device=device)
        layout, form = ("NHD", "HND")[seed // 4 % 2], FORMS[seed % 4]
        return Step(
            device, *zip(*sizes, strict=True), self.page_size, heads, head_size, layout, form, self.dtype,
            self.kv_dtype, options, pattern=self.pattern,
        )  # fmt: skip

    def run_arguments(self, step):
        sinks = torch.linspace(-1, 3, step.heads[0], device=step.device) if self.sinks else None
        return {"sinks": sinks, "skip_softmax_threshold_scale_factor": 1e-7 if self.skips else None}


PLAIN = Case("plain", 16, GQA, 128)
PAGES_OF_1 = Case("causal-page1", 1, GQA, 128, CAUSAL)
MASKED = Case("mask", 5, GQA, 128, pattern="custom_mask")
ITEMS = Case("items", 16, GQA, 128, CAUSAL, "items")
ROTATED = Case("rope", 16, GQA, 128, CAUSAL | ROPE | {"rope_theta": 5e5, "rope_scale": 2.0}, offsets=True)
BIASED = Case("alibi", 5, MHA, 128, CAUSAL | ALIBI, offsets=True)
E4M3 = Case("e4m3", 16, GQA, 128, CAUSAL | {"sm_scale": 0.05}, kv_dtype=e4m3)
CASES = [
    *(PLAIN, PAGES_OF_1, MASKED, ITEMS, ROTATED, BIASED, E4M3),
    Case("window-cap-sinks", 5, MHA, 256, CAUSAL | {"window_left": 30, "logits_soft_cap": 2.0}, sinks=True),
    Case("packed-window-skipping", 1, GQA, 256, {"window_left": 300}, "packed_custom_mask", skips=True),
    Case("e5m2-rope-items", 1, MHA, 256, ROPE, "items", kv_dtype=e5m2),
    Case("bf16-window", 16, GQA, 128, CAUSAL | {"window_left": 0}, dtype=bfloat16),
]
BESIDE_FLASHINFER = [
    *(PLAIN, PAGES_OF_1, MASKED, ITEMS, replace(ROTATED, offsets=False), replace(BIASED, offsets=False)),
    replace(CASES[-1], options=CAUSAL | {"window_left": 33}),
    replace(E4M3, name="bf16-e4m3", dtype=bfloat16),
    replace(E4M3, name="bf16-e5m2", dtype=bfloat16, kv_dtype=e5m2),
]


def each(cases):
    marked = [pytest.param(case, id=case.name, marks=pytest.mark.xdist_group(f"api-{case.name}")) for case in cases]
    return pytest.mark.parametrize("case", marked)


def check(step, results, sinks):
    """The first result is compared with the others too."""
    expected = step.expected(sinks)
    for result in results:
        if step.dtype == float16 and not step.rope:
            assert_agree(result, expected)
        assert_close(result, expected, step.score_error)
        if step.dtype == float16:
            assert_agree(result, results[0])


@pytest.mark.parametrize("turn", [0, *(pytest.param(turn, marks=pytest.mark.gpu) for turn in (1, 2))])
@each(CASES)
def test_paged_ragged_and_single_calls_agree_with_the_reference_and_each_other(device, case, turn):
    step = case.step(device, CASES.index(case) + 5 * turn)
    arguments = case.run_arguments(step)
    results = [step.run(step.paged(), **arguments), step.run(step.ragged(), **arguments), step.singly(**arguments)]
    check(step, results, arguments["sinks"])


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "ragged"])
@each(CASES)
def test_a_graph_replays_after_plans_that_never_synchronise(device, case, paged):
    first, *later = (case.step(device, 3 * CASES.index(case) + paged, shuffle) for shuffle in range(3))
    plan, arguments = Step.paged if paged else Step.ragged, case.run_arguments(first)
    wrapper = plan(first, first.graph_wrapper(paged))
    first.run(wrapper, **arguments)
    result, replay = capture(lambda: first.run(wrapper, **arguments))
    for step, on_host in zip(later, (False, True), strict=True):
        arrays = step.arrays if paged else {"qo_indptr": step.qo_indptr, "kv_indptr": step.kv_indptr}
        changes = {name: array.cpu() for name, array in arrays.items() if on_host}
        if "alibi_slopes" in step.options:
            step.options["alibi_slopes"] /= 2 + on_host
        plan(step, StrictPlanner(wrapper), **changes)
        for name in "q", "k", "v":
            getattr(first, name).copy_(getattr(step, name))
        step.fill(first.cache)
        replay()
        check(step, [result], arguments["sinks"])


@dataclass
class StrictPlanner:
    wrapper: object

    def plan(self, **arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.wrapper.plan(**arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@each([MASKED, ITEMS, ROTATED, E4M3])
def test_a_single_call_can_be_captured(device, case):
    step = case.step(device, 0)
    q, k, v = next(step.requests())
    arguments = step.single_arguments(0)
    expected = flashinfer.single_prefill_with_kv_cache(q, k, v, **arguments)
    output, replay = capture(lambda: flashinfer.single_prefill_with_kv_cache(q, k, v, **arguments))
    step.singly()
    replay()
    assert_agree([output], [expected])


def distance(output, expected):
    return float((output.double() - expected).norm() / expected.norm())


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 4, 5])
@each(BESIDE_FLASHINFER)
def test_flashinfer_itself_agrees(device, case, seed, request):
    """Where both round more than their output, ours must be as near to the reference as theirs."""
    theirs = pytest.importorskip("flashinfer")
    step = case.step(device, seed, causal_fit=True)
    output, lse = step.run(step.paged())
    expected, _ = step.expected()
    slopes = step.options.pop("alibi_slopes", None)
    step.cache = tuple(side.float().nan_to_num().to(side.dtype).contiguous() for side in step.sides())
    for backend in ["fa2", "fa3"] if case in (PLAIN, PAGES_OF_1) else ["fa2"]:
        buffer = workspace(device, 512 << 20).zero_()
        wrapper = theirs.BatchPrefillWithPagedKVCacheWrapper(buffer, step.layout, backend=backend)
        their_output, their_lse = step.run(step.paged(wrapper))
        if slopes is not None:
            cached = (step.kv_indptr.diff() - step.qo_indptr.diff()).repeat_interleave(step.qo_indptr.diff())
            their_lse -= cached[:, None] * slopes / math.log(2)
        if step.dtype == float16 and not step.rope:
            assert_agree((output, lse), (their_output, their_lse))
        else:
            ours, other = distance(output, expected), distance(their_output, expected)
            print(f"distance {ours:.3e}, theirs {other:.3e}")
            assert max(ours, other) < 2 * torch.finfo(step.dtype).eps
            if case.name == "bf16-window":
                request.applymarker(pytest.mark.xfail(reason="they sum the rounded weights", strict=True))
            assert ours <= other
