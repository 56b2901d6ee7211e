"""Starts `vllm serve` on loopback and talks to it in token ids."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import pytest
import requests

SMOLLM2 = os.environ.get("PAGED_PREFILL_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
TIMEOUT_SECONDS = 480


@dataclass
class Launch:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def launch(backend, *arguments, graphs="FULL_AND_PIECEWISE", requests=32, chunk=512, **environment):
    """SmolLM2 on a GPU that it shares, with few graphs to capture."""
    compilation = {
        "cudagraph_mode": graphs,
        "prefill_cudagraph_capture_token_sizes": [32, 128, chunk],
        "decode_cudagraph_capture_request_sizes": [4, requests],
    }
    options = (
        f"--attention-backend {backend} --skip-tokenizer-init --max-model-len 4096 --max-num-seqs {requests} "
        f"--max-num-batched-tokens {chunk} --kv-cache-memory-bytes {2**30} --gpu-memory-utilization 0.05"
    )
    return Launch(
        [SMOLLM2, *options.split(), "--compilation-config", json.dumps(compilation), *arguments],
        {"OMP_NUM_THREADS": "2", "VLLM_USE_FLASHINFER_SAMPLER": "0", **environment},
    )


def launch_ours(settings=None, *arguments, **options):
    """A synchronisation in a step, or a compilation after warm-up, kills the server."""
    arguments += ("--jit-monitor-mode", "error", "--additional-config", json.dumps({"paged_prefill": settings or {}}))
    return launch("PAGED_PREFILL", *arguments, VLLM_GPU_SYNC_CHECK="error", VLLM_LOG_STATS_INTERVAL="0.02", **options)


@dataclass
class Completion:
    tokens: list[int]
    likeliest: list[dict[str, float]]  # For each step, the log-probabilities of the likeliest tokens.


class Server:
    def __init__(self, launch, port, log_path):
        self.url = f"http://127.0.0.1:{port}"
        self.log_path = log_path
        self.session = requests.Session()
        self.session.trust_env = False  # No proxy for loopback.
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                ["vllm", "serve", *launch.arguments, "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ | LOOPBACK | {"PYTHONUNBUFFERED": "1"} | launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def fail(self, what):
        """The API server's own traceback fills the end of the log, so the engine's last lines are shown too."""
        lines = self.log.splitlines()
        engine = [line for line in lines if not line.startswith("(APIServer")]
        tail = "\n".join([*engine[-60:], "...", *lines[-10:]])
        pytest.fail(f"Server {self.log_path.stem} {what}. From {self.log_path}:\n{tail}", pytrace=False)

    def is_ready(self):
        if self.process.poll() is not None:
            self.fail(f"exited with status {self.process.returncode}")
        try:
            return self.session.get(f"{self.url}/health", timeout=2).ok
        except requests.RequestException:
            return False

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    # The numbers of log-probabilities asked for below are the ones that vLLM's warm-up compiles its sampler for.

    def generate(self, prompts, new_tokens):
        """Greedy completions of prompts that are sent together."""
        choices = self._complete(prompts, max_tokens=new_tokens, logprobs=5, return_tokens_as_token_ids=True)
        return [Completion(choice["token_ids"], choice["logprobs"]["top_logprobs"]) for choice in choices]

    def score(self, prompts):
        """Teacher-forced log-probabilities of every token but each prompt's first. These skip the prefix cache."""
        choices = self._complete(prompts, max_tokens=1, prompt_logprobs=1)
        return [
            candidates[str(token)]["logprob"]
            for prompt, choice in zip(prompts, choices, strict=True)
            for token, candidates in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        ]

    def metric(self, name):
        """Summed over its labels."""
        metrics = self.session.get(f"{self.url}/metrics", timeout=TIMEOUT_SECONDS).text
        values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", metrics, re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def prefix_cache_hits(self):
        return self.metric("prefix_cache_hits_total")

    def reads_saved(self):
        """KV token reads that prefix sharing has saved so far, according to the log."""
        return sum(map(int, re.findall(r"prefix sharing saved [\d.]+% of KV reads \((\d+) of", self.log)))

    def startup_lines(self):
        return re.findall(r"PAGED_PREFILL on .* kernel, .*", self.log)

    def _complete(self, prompts, **options):
        body = {"prompt": prompts, "temperature": 0, "ignore_eos": True, "return_token_ids": True, **options}
        try:
            response = self.session.post(f"{self.url}/v1/completions", json=body, timeout=TIMEOUT_SECONDS)
        except requests.RequestException as error:
            self.fail(f"did not answer ({error})")
        if not response.ok:
            self.fail(f"answered {response.status_code} ({response.text[:500]})")
        return sorted(response.json()["choices"], key=lambda choice: choice["index"])


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def serve(launches, log_folder):
    """Starts all the named servers at once, and fails as soon as any of them dies."""
    with ExitStack() as stack:
        servers = {}
        for (name, how), port in zip(launches.items(), free_ports(len(launches)), strict=True):
            servers[name] = Server(how, port, log_folder / f"{name}.log")
            stack.callback(servers[name].stop)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while starting := [server for server in servers.values() if not server.is_ready()]:
            if time.monotonic() > deadline:
                starting[0].fail(f"was not ready after {TIMEOUT_SECONDS} s")
            time.sleep(0.5)
        yield servers
