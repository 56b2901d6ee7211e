"""`vllm serve` with SmolLM2 on a GPU, beside the stock backends. Run with `-rP` to see the figures.

Rounding is judged by the stock backends' own: how far TRITON_ATTN's log-probabilities lie from FLASH_ATTN's.
"""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from servers import SMOLLM2, Completion, launch, launch_ours, serve

from vllm_paged_prefill_plugin.cli.evaluation.prompts import prose

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu servers")]

ALLOWED_RATIO = 1.5
PASSAGE_LENGTHS = [3000, 17, 1025, 2, 640, 64, 1500, 333]
PREFIX_LENGTH = 3072
SUFFIX_LENGTHS = range(1, 190, 6)  # Together they take several chunks, so decodes meet prefills.
NEW_TOKENS = 64


OURS = {
    "default": launch_ours(),
    "interleaved": launch_ours(graphs="FULL", VLLM_KV_CACHE_LAYOUT="BLHNC"),
    "unshared": launch_ours({"share_prefixes": False}),
}
LOSSY = {"skipping": launch_ours({"skip_softmax": 100})}
STOCK = {"flash": launch("FLASH_ATTN"), "triton": launch("TRITON_ATTN")}


@dataclass
class Results:
    scores: np.ndarray
    completions: list[Completion]
    prefix_cache_hits: float
    reads_saved: int


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with serve(OURS | LOSSY | STOCK, tmp_path_factory.mktemp("logs")) as servers:
        yield servers


@pytest.fixture(scope="module")
def results_of(servers):
    """Sends a server the traffic when its results are first wanted, so that one that dies fails only its own tests."""
    from transformers import AutoTokenizer

    tokens = iter(AutoTokenizer.from_pretrained(SMOLLM2).encode(prose()[:100_000], verbose=False))

    def take(length):
        return [next(tokens) for _ in range(length)]

    passages = [take(length) for length in PASSAGE_LENGTHS]
    prefix = take(PREFIX_LENGTH)
    prompts = [prefix + take(length) for length in SUFFIX_LENGTHS]

    @cache
    def results_of(name):
        server = servers[name]
        scores = np.array(server.score(passages))
        server.generate([[*prefix, 0]], 1)
        completions = server.generate(prompts, NEW_TOKENS)
        return Results(scores, completions, server.prefix_cache_hits(), server.reads_saved())

    return results_of


def prefill_distance(one, other):
    return np.abs(one.scores - other.scores).mean()


def decode_distance(one, other):
    """Over the likeliest tokens of each decode step that the two reached by the same tokens."""
    differences, steps = [], 0
    for ours, theirs in zip(one.completions, other.completions, strict=True):
        for step in range(1, NEW_TOKENS):
            if ours.tokens[step - 1] != theirs.tokens[step - 1]:
                break
            left, right = ours.likeliest[step], theirs.likeliest[step]
            differences += [left[token] - right[token] for token in left.keys() & right.keys()]
            steps += 1
    assert steps >= 4 * len(one.completions), "the completions part too early to be a matter of rounding"
    return np.abs(differences).mean()


def assert_within_rounding(distance, results_of, one, other):
    measured = distance(results_of(one), results_of(other))
    stock = distance(results_of("triton"), results_of("flash"))
    print(f"{distance.__name__}: {one} to {other} {measured:.5f}, triton to flash {stock:.5f}, {measured / stock:.2f}x")
    assert measured <= ALLOWED_RATIO * stock


@pytest.mark.parametrize("name", OURS)
def test_start_up_names_the_kernel_and_captures_graphs(servers, name):
    [line] = servers[name].startup_lines()
    print(line)

    kernel = "hopper" if torch.cuda.get_device_capability() == (9, 0) else "portable"
    assert f"{kernel} kernel, layout {'BLHNC' if name == 'interleaved' else 'LBNHC'}, page size 64" in line
    assert "Capturing CUDA graphs (FULL)" in servers[name].log
    assert ("Capturing CUDA graphs (PIECEWISE)" in servers[name].log) == (name != "interleaved")
    assert "Kernel JIT monitor activated" in servers[name].log


@pytest.mark.parametrize("name", OURS)
def test_teacher_forced_log_probabilities_are_within_rounding_of_flash_attention(results_of, name):
    assert_within_rounding(prefill_distance, results_of, name, "flash")


@pytest.mark.parametrize("name", OURS)
def test_decoding_after_prefix_cache_hits_is_within_rounding_of_flash_attention(results_of, name):
    assert results_of(name).prefix_cache_hits >= len(SUFFIX_LENGTHS) * PREFIX_LENGTH
    assert_within_rounding(decode_distance, results_of, name, "flash")


@pytest.mark.parametrize("name", ["default", "interleaved"])
def test_sharing_runs_in_decode_steps_and_is_within_rounding_of_not_sharing(results_of, name):
    one_step = len(SUFFIX_LENGTHS) * PREFIX_LENGTH
    print(f"{name}: sharing saved {results_of(name).reads_saved / (NEW_TOKENS * one_step):.0%} of the prefix's reads")

    assert results_of(name).reads_saved > NEW_TOKENS / 4 * one_step  # Far more than the prefills could account for.
    assert results_of("unshared").reads_saved == 0
    assert_within_rounding(decode_distance, results_of, name, "unshared")


def test_skip_softmax_logs_its_share_and_keeps_the_perplexity(servers, results_of):
    rise = np.expm1((results_of("flash").scores - results_of("skipping").scores).mean())
    lines = re.findall(r"skip-softmax skipped [\d.]+% of key tiles \((\d+) of (\d+)\)", servers["skipping"].log)
    skipped, met = np.array([(0, 0), *lines], dtype=np.int64).sum(0)
    print(f"{skipped} of {met} tiles skipped in the intervals logged, perplexity {rise:+.2%}")

    assert 0 < skipped < met
    assert rise < 0.05
    assert "skip-softmax" not in servers["default"].log
