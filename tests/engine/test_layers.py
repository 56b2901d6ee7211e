"""What no tiny model of Transformers' reaches, on vLLM's attention layers against the float64 reference."""

import pytest

SPANS = {0: [(3, 12), (25, 62)], 2: [(1, 4)]}
WINDOWED = {"per_layer_sliding_window": 16}
SMALL, LARGE = 2.0**-12, 2.0**10

CACHES = {
    "16 bits ignore the layer's scales": ("auto", 2.0**-4, 2.0**3, {}),
    "e4m3": ("fp8", SMALL, LARGE, {}),
    "e4m3 by head": ("fp8_e4m3", [SMALL, SMALL / 2], [LARGE, 2.0**-9], {}),
    "e5m2": ("fp8_e5m2", 2.0**-18, LARGE, {}),
    "e4m3 with padded rows": ("fp8", SMALL, LARGE, {"head_size": 72}),
    "fp8 by token": ("fp8_per_token_head", SMALL, LARGE, {}),
    "int8 by token": ("int8_per_token_head", 2.0**-4, LARGE, {}),
    "smaller values": ("auto", 1.0, 1.0, {"head_size": 192, "head_size_v": 128}),
    "largest head": ("auto", 1.0, 1.0, {"head_size": 512}),
}


def test_layers_of_a_group_share_a_plan_only_if_their_windows_agree(on_cpu, tiny_llama):
    layers = [WINDOWED, {}, WINDOWED, {"per_layer_sliding_window": 4096}]
    masks = [{"window": 16}, {}, {"window": 16}, {}]

    assert on_cpu("layer_rig.check_masks", tiny_llama, layers, masks) == 2


@pytest.mark.parametrize("causal", [[False] * 3, [False, True, True]], ids=["none", "some"])
def test_requests_that_are_not_causal(on_cpu, tiny_llama, causal):
    on_cpu("layer_rig.check_masks", tiny_llama, [{}, WINDOWED], [{}, {"window": 16}], causal=causal)


def test_each_layer_chooses_whether_spans_apply_and_whether_its_window_limits_them(on_cpu, tiny_llama):
    layers = [{"use_mm_prefix": False}, WINDOWED, WINDOWED | {"mm_prefix_clamp_sliding_window": True}]
    masks = [{}, {"window": 16, "spans": True}, {"window": 16, "spans": True, "window_limits_spans": True}]

    on_cpu("layer_rig.check_masks", tiny_llama, layers, masks, spans=SPANS, architecture={"is_mm_prefix_lm": True})


def test_spans_that_the_model_did_not_declare_are_refused_unless_its_layers_ignore_them(on_cpu, tiny_llama):
    on_cpu("layer_rig.check_masks", tiny_llama, [{"use_mm_prefix": False}], [{}], spans=SPANS)
    with pytest.raises(ValueError, match="spans in a model that does not declare is_mm_prefix_lm"):
        on_cpu("layer_rig.check_masks", tiny_llama, [{}], [{"spans": True}], spans=SPANS)


def test_reference_sliding_window_keeps_the_prompt_in_sight(on_cpu, tiny_llama):
    """The other layers stand for a drafter's, which keep their own masks."""
    layers, masks = [{"rswa_window": 8}, WINDOWED, {}], [{"window": 8, "open_prefix": True}, {"window": 16}, {}]

    on_cpu("layer_rig.check_masks", tiny_llama, layers, masks, prefixes=[35, 20, 7], architecture={"rswa_window": 8})


def test_square_root_alibi_takes_the_slopes_as_given(on_cpu, tiny_llama):
    on_cpu("layer_rig.check_root_alibi", tiny_llama, [0.03125, 0.9, 0.2, 0.5])


@pytest.mark.parametrize(("cache_type", "key_scales", "value_scales", "shape"), CACHES.values(), ids=CACHES)
def test_a_cache_reads_back_for_its_owner_and_a_borrower(
    on_cpu, tiny_llama, cache_type, key_scales, value_scales, shape
):
    on_cpu("layer_rig.check_scales", tiny_llama, cache_type, key_scales, value_scales, **shape)


@pytest.mark.parametrize("scales", [0.5, [0.5, 0.125]], ids=["one", "by head"])
def test_queries_that_the_model_quantised_keep_their_scale(on_cpu, tiny_llama, scales):
    on_cpu("layer_rig.check_quantised_queries", tiny_llama, scales)


@pytest.mark.parametrize(("settings", "rounded"), [({}, False), ({"fp8_queries": True}, True)], ids=["default", "on"])
def test_queries_are_rounded_to_fp8_only_on_request_and_the_log_says_so(on_cpu, tiny_llama, settings, rounded):
    assert ("fp8 queries on" in on_cpu("layer_rig.check_fp8_queries", tiny_llama, settings, rounded)) == rounded


@pytest.mark.parametrize(("settings", "tally"), [({}, [0, 0]), ({"skip_softmax": 0.5}, [4, 2])], ids=["default", "on"])
def test_tiles_are_skipped_only_on_request_and_are_counted(on_cpu, tiny_llama, settings, tally):
    line, tiles, exact = on_cpu("layer_rig.check_skipping", tiny_llama, settings)

    assert ("skip-softmax at 0.5" in line, tiles, exact) == (bool(settings), tally, not settings)


def test_fused_fp8_output(on_cpu, tiny_llama):
    on_cpu("layer_rig.check_fused_output", tiny_llama)


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_neighbours_change_no_bit_in_batch_invariant_mode(on_cpu, tiny_llama, batch_invariant):
    assert on_cpu("layer_rig.is_decode_the_same_beside_others", tiny_llama, batch_invariant) == batch_invariant
