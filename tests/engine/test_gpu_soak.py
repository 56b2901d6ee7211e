"""`vllm serve` under long, mixed traffic, on a small cache whose unused pages hold NaN. `-rP` shows the figures.

A synchronisation in a step, or a compilation after warm-up, kills the server.
"""

import os
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from models import PLAIN_PYTORCH
from servers import SMOLLM2, launch_ours, serve
from soaking import play, traffic

from vllm_paged_prefill_plugin.cli.evaluation.prompts import prose
from vllm_paged_prefill_plugin.cli.evaluation.verdict import NOISE_RATIO, WORST_PASSAGE_RATIO

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("soak")]

REQUESTS, PAGES = 6000, 128
SAMPLED, LONGEST_SAMPLED = 100, 40
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ["--scheduler-cls=poisoning.PoisoningScheduler", f"--num-gpu-blocks-override={PAGES}"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {"VLLM_KV_CACHE_LAYOUT": "BLHNC", "VLLM_WORKER_MULTIPROC_METHOD": "fork", "PYTHONPATH": path}
    launch = launch_ours(None, *options, requests=64, chunk=2048, **environment)
    with serve({"soak": launch}, tmp_path_factory.mktemp("logs")) as servers:
        yield servers["soak"]


@pytest.fixture(scope="module")
def requests(server):
    from transformers import AutoTokenizer

    requests = traffic(REQUESTS, AutoTokenizer.from_pretrained(SMOLLM2).encode(prose(), verbose=False))
    began = time.monotonic()
    try:
        play(server.url, requests)
    except Exception as error:
        server.fail(f"broke off the soak ({error!r})")
    print(f"{len(requests)} requests in {time.monotonic() - began:.0f} s")
    return requests


@pytest.fixture(scope="module")
def answered(requests):
    return [request for request in requests if request.tokens is not None]


@pytest.fixture(scope="module")
def reports(server, requests):
    """Columns: pages poisoned so far, and the bytes of tensors, of PyTorch's pool and of the engine's process."""
    return np.array(re.findall(r"soak: (\d+) (\d+) (\d+) (\d+)", server.log), dtype=np.int64)


def test_the_traffic_preempts_shares_aborts_and_meets_poison(server, requests, answered, reports):
    preempted, abandoned = server.metric("num_preemptions_total"), len(requests) - len(answered)
    hits = server.prefix_cache_hits() / server.metric("prefix_cache_queries_total")
    print(f"{len(answered)} answered, {abandoned} abandoned, {preempted:.0f} preemptions, {hits:.0%} prefix hits")
    print(f"{server.reads_saved()} reads saved by sharing, {reports[-1, 0]} pages poisoned")

    assert len(answered) >= 5000
    assert min(preempted, abandoned) >= 100
    assert server.metric("request_success_total") < len(answered) + abandoned / 2, "hanging up aborted nothing"
    assert server.reads_saved() > 0
    assert reports[-1, 0] > 10 * PAGES


def test_every_answer_is_whole_and_finite(requests, answered):
    assert all(request.tokens is not None for request in requests if request.patience is None)
    for request in answered:
        assert len(request.tokens) == len(request.logprobs) == request.new_tokens
        # vLLM reports a NaN as null or as -9999. The likeliest of 49,152 tokens is above -11.
        assert all(logprob is not None and -11 < logprob <= 0 for logprob in request.logprobs)


def test_the_server_ends_idle_and_compiled_nothing_late(server, requests):
    deadline = time.monotonic() + 20
    while server.metric("num_requests_running") + server.metric("num_requests_waiting") and time.monotonic() < deadline:
        time.sleep(0.2)

    assert server.metric("num_requests_running") == server.metric("num_requests_waiting") == 0
    assert server.is_ready()
    assert "will use mode=error" in server.log


def test_memory_does_not_grow(reports):
    """The first quarter of the steps is left for pools to fill. The second is compared with the last."""
    _, early, _, late = np.array_split(reports[:, 1:], 4)
    tensors = (late[:, 0].min() - early[:, 0].min()) / MIB
    pool, process = (late[:, 1:].max(0) - early[:, 1:].max(0)) / MIB
    print(f"growth in MiB: tensors {tensors:.2f}, PyTorch's pool {pool:.0f}, the process {process:.0f}")

    assert tensors < 1
    assert pool <= 32
    assert process <= 64


def test_sampled_answers_agree_with_transformers(answered):
    """The longest answers are among them, since those are the likeliest to have been preempted."""
    from transformers import AutoModelForCausalLM

    by_length = sorted(answered, key=lambda request: -request.new_tokens)
    sample = by_length[:LONGEST_SAMPLED] + random.Random(0).sample(by_length[LONGEST_SAMPLED:], SAMPLED)

    @torch.no_grad()
    def logprobs_in(dtype):
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, **PLAIN_PYTORCH).cuda()
        for request in sample:
            tokens = torch.tensor([request.prompt + request.tokens[:-1]], device="cuda")
            table = model(tokens, use_cache=False, logits_to_keep=request.new_tokens).logits[0].float().log_softmax(-1)
            yield table[range(request.new_tokens), request.tokens].cpu().numpy()

    exact = list(logprobs_in(torch.float32))
    ours, noise = (
        [np.abs(one - other) for one, other in zip(scores, exact, strict=True)]
        for scores in ([request.logprobs for request in sample], logprobs_in(torch.bfloat16))
    )
    (mean, worst), (noise_mean, noise_worst) = (
        (np.concatenate(gaps).mean(), max(gap.mean() for gap in gaps)) for gaps in (ours, noise)
    )
    print(f"{mean:.4f} from Transformers in float32, and {worst:.4f} in the worst answer")
    print(f"Transformers in bfloat16: {noise_mean:.4f} and {noise_worst:.4f}")

    assert mean <= NOISE_RATIO * noise_mean
    assert worst <= WORST_PASSAGE_RATIO * noise_worst
