"""`vllm-paged-prefill eval` with real engines. tests/evaluation covers its prompts and its rules."""

import pytest

pytestmark = pytest.mark.xdist_group("offline")


def verdicts(report, engine):
    return {check["measure"]: check["verdict"] for check in report["checks"] if check["engine"] == engine}


def test_it_passes_a_right_backend_and_fails_a_slightly_wrong_one(on_cpu, tiny_llama):
    options = "--context 200 --limit 1 --layout BLHNC"

    outcome = on_cpu("commands.run_with_fault", "eval", tiny_llama, *options.split())

    right, wrong = (verdicts(outcome.report, name) for name in ("PAGED_PREFILL", "PAGED_PREFILL, BLHNC"))
    assert "FAIL" not in right.values()
    assert right["gap between cold and cached prefix"] == right["gap between sharing on and off"] == "pass"
    for part in "prefill", "decode, cold", "decode, cached":
        assert (right[f"log-probability gap in {part}"], wrong[f"log-probability gap in {part}"]) == ("pass", "FAIL")
    engines = {figures["engine"]: figures for figures in outcome.report["engines"]}
    assert engines["PAGED_PREFILL, sharing off"]["reads_spared"] == 0 < engines["PAGED_PREFILL"]["reads_spared"]
    assert "layout BLHNC" in engines["PAGED_PREFILL, BLHNC"]["description"]
    assert (outcome.code, outcome.report["passed"]) == (1, False)
    assert outcome.output.endswith("checks, in PAGED_PREFILL, BLHNC\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--context", "4096"], "max_model_len (4096) is greater"),
        (["--context", "32"], "a passkey does not fit in 32 tokens"),
        (["--kv-cache-dtype", "fp4"], "--kv-cache-dtype must be one of fp8,"),
        (["--kv-cache-dtype", "int8_per_token_head", "--fp8-queries"], "needs an fp8 cache with static scales"),
        (["--engine-args", '{"block": 1}'], "unexpected keyword argument 'block'"),
        (["--baseline", "FLASH_ATTN"], "FLASH_ATTN needs a GPU"),
    ],
)
def test_what_would_stop_an_engine_gets_one_line_before_any_starts(on_cpu, tiny_llama, options, cause):
    outcome = on_cpu("commands.run", "eval", tiny_llama, *options)

    [line] = outcome.errors.splitlines()
    assert cause in line
    assert outcome.code == 2


def test_a_missing_model_gets_one_line(on_cpu, tmp_path):
    outcome = on_cpu("commands.run", "eval", tmp_path)

    [line] = outcome.errors.splitlines()
    assert (outcome.code, line.startswith(f"error: {tmp_path}: ")) == (2, True)


def test_an_engine_that_fails_is_named_with_its_reason(on_cpu, tiny_llama):
    options = ["--context", "16", "--passkeys", "0", "--engine-args", '{"block_size": 24}']

    outcome = on_cpu("commands.run", "eval", tiny_llama, *options)

    last = outcome.errors.splitlines()[-1]
    assert last.startswith("error: PAGED_PREFILL failed: ")
    assert "block_size not supported" in last
    assert outcome.code == 1
