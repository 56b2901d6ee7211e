"""The signatures are FlashInfer's, and an argument that is wrong or not served is named in an error."""

import ast
import importlib.util
import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from steps import Step, int32, workspace

from paged_prefill import flashinfer

PAGED, RAGGED = "BatchPrefillWithPagedKVCacheWrapper", "BatchPrefillWithRaggedKVCacheWrapper"
OUR_KEYWORDS = [
    *("alibi_slopes", "sinks", "q_position_offsets", "k_position_offsets", "prefix_len_ptr", "token_pos_in_items_ptr"),
    *("skip_softmax_threshold_scale_factor", "skip_softmax_tally"),
]
SOME_TENSOR = torch.zeros(1)


def parameters(definition):
    """Positional parameters with their defaults, the name of *args, and the keyword-only ones with theirs."""
    arguments = definition.args
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return (
        [argument.arg for argument in arguments.args],
        list(map(ast.unparse, arguments.defaults)),
        arguments.vararg and arguments.vararg.arg,
        {(argument.arg, ast.unparse(default)) for argument, default in keywords},
    )


def find(node, path):
    """The last definition of a name follows its overloads."""
    for name in path.split("."):
        *_, node = (child for child in node.body if getattr(child, "name", None) == name)
    return node


@pytest.mark.parametrize(
    ("module", "name", "methods"),
    [
        ("prefill", PAGED, [".__init__", ".plan", ".run"]),
        ("prefill", RAGGED, [".__init__", ".plan", ".run"]),
        ("prefill", "single_prefill_with_kv_cache", [""]),
        ("cascade", "merge_state", [""]),
    ],
)
def test_signatures_are_those_of_the_installed_flashinfer(module, name, methods):
    installed = importlib.util.find_spec("flashinfer") or pytest.skip("FlashInfer is not installed")
    their_source = ast.parse(Path(installed.origin).with_name(f"{module}.py").read_text())
    our_source = ast.parse(inspect.getsource(getattr(flashinfer, name)))
    assert getattr(flashinfer.prefill, name) is getattr(flashinfer, name)
    for method in methods:
        ours, theirs = (parameters(find(source, name + method)) for source in (our_source, their_source))
        assert ours[:3] == theirs[:3]
        assert theirs[3] <= ours[3] <= theirs[3] | {(keyword, "None") for keyword in OUR_KEYWORDS}


def test_it_imports_without_vllm_or_flashinfer():
    code = f"import sys; sys.path[:] = {sys.path}; sys.modules.update(vllm=None, flashinfer=None)\n"
    subprocess.run([sys.executable, "-c", code + "from paged_prefill import flashinfer"], check=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qo_indptr", int32([0, 5, 4])),
        ("qo_indptr", int32([1, 4, 7])),
        ("qo_indptr", int32([])),
        ("qo_indptr", torch.tensor([0, 4, 7])),
        ("qo_indptr", int32([0, 4, 7], "meta")),
        ("paged_kv_indptr", int32([0, 3, 2])),
        ("paged_kv_indptr", int32([-(10**9), 2, 3])),
        ("paged_kv_indptr", int32([0, 2, 10**9])),
        ("paged_kv_indptr", int32([0, 3])),
        ("paged_kv_indices", int32([0, -1, 2])),
        ("paged_kv_indices", int32([0, 1])),
        ("paged_kv_last_page_len", int32([0, 7])),
        ("paged_kv_last_page_len", int32([4, 17])),
        ("paged_kv_last_page_len", int32([4])),
        ("seq_lens", int32([20, 8])),
        ("seq_lens_q", int32([3, 4])),
        ("num_kv_heads", 3),
        ("head_dim_qk", 20),
        ("page_size", 0),
        ("page_size", None),
        ("q_data_type", "float17"),
        ("q_data_type", torch.float8_e4m3fn),
        ("kv_data_type", "bfloat16"),
        ("pos_encoding_mode", "alibi"),
        ("alibi_slopes", SOME_TENSOR),
        ("window_left", -2),
        ("sm_scale", 0.0),
        ("logits_soft_cap", -1.0),
        ("qo_indptr", int32([0, 4, 2**21 + 1])),
        ("qo_indptr", int32([0] * (2**14 + 2))),
        ("rope_theta", 5e5),
        ("rope_scale", 2.0),
        ("q_position_offsets", int32([1, 2])),
        ("custom_mask", torch.ones(100, dtype=torch.bool)),
        ("custom_mask", torch.ones(101)),
        ("custom_mask", torch.ones(101, dtype=torch.bool, device="meta")),
        ("packed_custom_mask", torch.ones(101, dtype=torch.uint8)),
        ("packed_custom_mask", torch.ones(13, dtype=torch.bool)),
        ("prefix_len_ptr", int32([1, 2])),
        ("token_pos_in_items_ptr", int32([1, 2])),
        ("token_pos_in_items_len", 4),
        ("max_item_len_ptr", int32([1, 2])),
    ],
)
def test_a_bad_plan_names_the_argument(device, name, value):
    with pytest.raises(ValueError, match=name):
        Step(device).paged(**{name: value})


@pytest.mark.parametrize(
    ("name", "values"),
    [("qo_indptr", [0, 5, 4]), ("paged_kv_indices", [0, -1, 2]), ("paged_kv_last_page_len", [0, 7])],
)
def test_values_on_the_device_are_checked_too(device, monkeypatch, name, values):
    monkeypatch.setattr("paged_prefill.flashinfer.arrays.on_host", lambda _: False)
    step = Step(device)
    with pytest.raises(ValueError, match=name):
        step.paged(**{name: int32(values, device)})
    with pytest.raises(ValueError, match="paged_kv_indices has page 9"):
        step.run(step.paged(paged_kv_indices=int32([0, 9, 2, -1], device)))


@pytest.mark.parametrize("shape", [(10, 15), (20, 10), (150,)], ids=str)
def test_a_mask_of_the_wrong_shape_is_refused(device, shape):
    step = Step(device, (10,), (20,))
    for call in step.paged, step.ragged, step.singly:
        with pytest.raises(ValueError, match="custom_mask must have 200 elements"):
            call(custom_mask=torch.ones(shape, dtype=torch.bool, device=device))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prefix_len_ptr", int32([3])),
        ("prefix_len_ptr", int32([-1, 3])),
        ("prefix_len_ptr", torch.ones(2)),
        ("token_pos_in_items_ptr", int32([0] * 13)),
        ("token_pos_in_items_ptr", int32([0] * 21)),
        ("token_pos_in_items_ptr", torch.zeros(20)),
        ("token_pos_in_items_len", 0),
        ("custom_mask", torch.ones(101, dtype=torch.bool)),
    ],
)
def test_bad_items_name_the_argument(device, name, value):
    step = Step(device, pattern="items")
    step.items = [(10, [0] * 10), (3, [0] * 4)]
    with pytest.raises(ValueError, match=name):
        step.ragged(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("head_dim_qk", 96),
        ("rope_theta", 0.0),
        ("rope_scale", {"rope_type": "llama3", "factor": 8.0}),
        ("k_position_offsets", int32([1])),
        ("q_position_offsets", torch.tensor([1, 2])),
    ],
)
def test_bad_rope_names_the_argument(device, name, value):
    with pytest.raises(ValueError, match=name):
        Step(device).paged(pos_encoding_mode="ROPE_LLAMA", **{name: value})


@pytest.mark.parametrize("name", ["kv_indptr", "v_indptr", "o_indptr", "qo_indptr_cpu", "kv_indptr_cpu", "seq_lens"])
def test_a_bad_ragged_plan_names_the_argument(device, name):
    with pytest.raises(ValueError, match=f"^{name}"):
        Step(device).ragged(**{name: int32([0, 9, 8])})


def test_a_run_that_disagrees_with_its_plan_names_the_argument(device):
    step = Step(device)
    wrapper, q, cache = step.paged(paged_kv_indices=int32([0, 4, 1])), step.q, step.cache
    for message, changes in (
        ("q must have the 7 rows", {"q": q[1:]}),
        ("q must have shape", {"q": q[:, :1]}),
        ("q must be torch.float16", {"q": q.bfloat16()}),
        ("q must be .* not .* on meta", {"q": q.to("meta")}),
        ("paged_kv_indices has page 4", {"paged_kv_cache": cache[:4]}),
        ("paged_kv_cache.*page_size", {"paged_kv_cache": cache[:, :, :8]}),
        ("paged_kv_cache.*num_kv_heads", {"paged_kv_cache": cache.repeat(1, 1, 1, 2, 1)}),
        ("paged_kv_cache must be torch.float16", {"paged_kv_cache": cache.bfloat16()}),
        ("paged_kv_cache must be a pair", {"paged_kv_cache": cache[:, 0]}),
        ("paged_kv_cache must be a pair", {"paged_kv_cache": (cache[:, 0],)}),
        ("paged_kv_cache.*page_size", {"paged_kv_cache": cache[:, :, 0]}),
        ("paged_kv_cache must hold as many", {"paged_kv_cache": (cache[:, 0], cache[1:, 1])}),
        ("out must be", {"out": q[1:]}),
        ("lse must be", {"lse": q[..., 0]}),
        ("lse_base", {"lse_base": "e"}),
        ("sinks", {"sinks": SOME_TENSOR}),
        ("k_scale", {"k_scale": 0.0}),
        ("skip_softmax_threshold_scale_factor", {"skip_softmax_threshold_scale_factor": -1.0}),
        ("skip_softmax_tally needs", {"skip_softmax_tally": SOME_TENSOR}),
        ("skip_softmax_tally must", {"skip_softmax_tally": SOME_TENSOR, "skip_softmax_threshold_scale_factor": 1.0}),
    ):
        with pytest.raises(ValueError, match=message):
            wrapper.run(**{"q": q, "paged_kv_cache": cache} | changes)
    with pytest.raises(ValueError, match="skip_softmax_threshold_scale_factor cannot be combined with batch_invariant"):
        step.run(step.paged(disable_split_kv=True), skip_softmax_threshold_scale_factor=1.0)
    with pytest.raises(ValueError, match="kv_indptr ends at 27"):
        step.ragged().run(q, step.k[1:], step.v[1:])
    with pytest.raises(ValueError, match=r"call plan\(\)"):
        type(wrapper)(workspace(device)).run(q, cache)


@pytest.mark.parametrize("kind", [PAGED, RAGGED])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_layout", "NDH"),
        ("backend", "cudnn"),
        ("use_cuda_graph", True),
        ("qo_indptr_buf", int32([0, 0])),
        ("custom_mask_buf", SOME_TENSOR),
    ],
)
def test_a_bad_constructor_call_names_the_argument(device, kind, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(flashinfer, kind)(workspace(device), **{name: value})


def test_bad_scales_for_each_token_name_the_argument(device):
    step = Step(device, kv_dtype=torch.float8_e4m3fn)
    wrapper, scales = step.ragged(use_token_head_sf=True), torch.ones(2, 27, 1, device=device)
    for value in None, scales, scales[:1].unbind(), scales[:, 1:].unbind(), scales.double().unbind():
        with pytest.raises(ValueError, match="kv_cache_sf"):
            step.run(wrapper, kv_cache_sf=value)


def test_states_that_do_not_match_are_not_merged(device):
    v, s = torch.zeros(3, 2, 64, device=device), torch.zeros(3, 2, device=device)
    for name, value in ("v_a", v[0]), ("v_b", v.half()), ("v_b", v[1:]), ("s_a", s.T), ("s_b", s.to("meta")):
        with pytest.raises(ValueError, match=f"^{name} must"):
            flashinfer.merge_state(**{"v_a": v, "s_a": s, "v_b": v, "s_b": s} | {name: value})


def test_offsets_that_would_not_fit_are_refused(device):
    arrays = [int32(values, device) for values in ([3, 1], [0, 2], [0] * 6, [0, 7], [7])]
    with pytest.raises(ValueError, match="vector_sparse_indptr must stay within the 6 entries"):
        flashinfer.block_sparse_indices_to_vector_sparse_offsets(*arrays, 4, 1, 4)


def test_what_has_no_kernel_is_refused_by_name(device):
    step = Step(device)
    paged, ragged = step.paged(), step.ragged()
    for call, arguments in (
        (step.paged, {"o_data_type": "bfloat16", "block_tables": SOME_TENSOR}),
        (step.ragged, {"o_data_type": "bfloat16"}),
        (step.singly, dict.fromkeys(["scale_q", "scale_k", "scale_v", "kv_cache_sf"], SOME_TENSOR)),
        (partial(step.run, paged), {"uses_spcompress": True, "kv_cache_sf": SOME_TENSOR, "k_scale": SOME_TENSOR}),
        (partial(step.run, ragged), {"o_scale": 2.0}),
        (partial(type(paged), workspace(device)), {"jit_args": [1], "variant_owns_mask": True}),
    ):
        for name, value in arguments.items():
            with pytest.raises(NotImplementedError, match=name):
                call(**{name: value})
