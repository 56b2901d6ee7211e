import json
from collections import Counter
from dataclasses import fields, replace
from importlib.resources import files

import pytest

from vllm_paged_prefill_plugin.cli.bench.cases import SUITES, Case, load_cases, load_wrapper_cases

GOOD = {"name": "mixed/small", "heads": [8, 2, 64], "requests": [[3, 1, 100], [1, 20, 60]], "shared": [[0, 4, 32]]}


@pytest.fixture
def case_file(tmp_path):
    def write(content):
        path = tmp_path / "cases.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps({"cases": content}).encode())
        return str(path)

    return write


@pytest.mark.parametrize("suite", [suite for suite in SUITES if suite != "fp8"])
def test_shipped_suites_pass_the_validation_of_a_users_file(suite):
    validated = load_cases(str(files("vllm_paged_prefill_plugin.cli.bench") / f"{suite}.json"))
    assert [(c.name, c.kv_lens) for c in validated] == [(c.name, c.kv_lens) for c in load_cases(suite)]


def test_the_fp8_suite_is_the_unmixed_serving_cases_on_an_e4m3_cache():
    serving, fp8 = {case.name: case for case in load_cases("serving")}, load_cases("fp8")
    assert {case.name.split("/")[0] for case in fp8} == {"prefill", "extend", "decode"}
    assert all(case.cache == "fp8_e4m3" and replace(case, cache=None) == serving[case.name] for case in fp8)


def test_the_features_suite_has_every_dense_feature_and_two_cases_in_each_family():
    cases = load_cases("features")
    required = {"name", "heads", "requests", "shared", "spread", "top_k", "picks"}
    assert set().union(*(case.features for case in cases)) == {field.name for field in fields(Case)} - required
    assert min(Counter(case.name.split("/")[0] for case in cases).values()) >= 2


def test_a_file_from_a_windows_editor_loads(case_file):
    text = json.dumps({"cases": [GOOD]}, indent=2).replace("\n", "\r\n")
    [case] = load_cases(case_file(text.encode("utf-8-sig")))
    assert (case.query_lens, case.kv_lens) == ([1, 1, 1, 20], [100, 100, 100, 60])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "Invalid JSON"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"{}", "cases: Field required"),
        ([], "no cases"),
        ([GOOD, GOOD], "2 cases are named 'mixed/small'"),
        ([GOOD | {"dropout": 0.1}], "cases.0.dropout"),
        ([GOOD | {"window": 0}], "window must be positive"),
        ([GOOD | {"cache": "int4"}], "cases.0.cache"),
        ([GOOD | {"scales": "head"}], "scales needs cache"),
        ([GOOD | {"window": 8, "chunk": 64}], "chunk cannot be combined with window"),
        ([GOOD | {"spans": [[4, 9], [9, 20]]}], "spans must be in order and apart"),
        ([GOOD | {"kind": "encoder", "shared": []}], "must equal its KV length"),
        ([GOOD | {"shard": [2, 2, 1], "shared": []}], "rank < ranks"),
        ([GOOD | {"top_k": 4, "window": 8, "shared": []}], "top_k cannot be combined with window"),
        ([GOOD | {"top_k": 4, "heads": [8, 2, 96], "shared": []}], "top_k needs a head size of 64 or 128"),
        ([GOOD | {"picks": "correlated"}], "picks needs top_k"),
        ([GOOD | {"heads": [8, 2]}], "cases.0.heads.2: Field required"),
        ([GOOD | {"heads": [8, 2, "64"]}], "cases.0.heads.2: .*integer"),
        ([GOOD | {"heads": [8, 3, 64]}], "multiple of the KV heads"),
        ([GOOD | {"heads": [8, 0, 64]}], "positive"),
        ([GOOD | {"requests": []}], "no requests"),
        ([GOOD | {"requests": [[4, 101, 100]]}], "new tokens <= KV length"),
        ([GOOD | {"shared": [[2, 3, 32]]}], "outside 0..3"),
        ([GOOD | {"shared": [[0, 4, 48]]}], "1 to 40 tokens"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(case_file, content, cause):
    path = case_file(content)
    with pytest.raises(ValueError, match=cause) as raised:
        load_cases(path)
    assert str(raised.value).startswith(path)
    assert "\n" not in str(raised.value)


def test_the_wrappers_suite_passes_the_validation_of_a_users_file():
    validated = load_wrapper_cases(str(files("vllm_paged_prefill_plugin.cli.bench") / "flashinfer.json"))
    assert [(c.name, c.features) for c in validated] == [(c.name, c.features) for c in load_wrapper_cases("flashinfer")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dropout": 0.1}, "cases.0.dropout"),
        ({"custom_mask": "banded"}, "cases.0.custom_mask"),
        ({"window": 8}, "window is only for bench kernels"),
        ({"alibi": "sqrt"}, "alibi must be linear"),
        ({"alibi": "linear", "heads": [6, 2, 64]}, "power of two"),
        ({"alibi": "linear", "rope": True}, "rope cannot be combined with alibi"),
        ({"piece": 16}, "piece must .* needs item_prefix"),
        ({"item_prefix": 0}, "item_prefix must be positive"),
        ({"item_prefix": 60}, "below every KV length"),
        ({"heavy_tiles": 1.5}, "between 0 and 1"),
    ],
)
def test_a_wrapper_case_that_would_not_run_as_written_is_refused(case_file, fields, cause):
    with pytest.raises(ValueError, match=cause):
        load_wrapper_cases(case_file([GOOD | fields]))
