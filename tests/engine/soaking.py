"""The soak's traffic: requests of mixed lengths on nested prefixes, some of which their clients give up on."""

import asyncio
import math
import random
from dataclasses import dataclass

import aiohttp

CLIENTS = 96
SYSTEM_PROMPTS = (70, 260, 1030, 2050)
DOCUMENTS = (0, 0, 130, 450)
STALL_SECONDS = 120


@dataclass
class Request:
    prompt: list[int]
    new_tokens: int
    patience: float | None
    """The seconds after which its client hangs up."""
    tokens: list[int] | None = None
    logprobs: list[float] | None = None


def traffic(count, text):
    """`text` is real prose, as tokens."""
    rng = random.Random(0)

    def excerpt(length):
        start = rng.randrange(len(text) - length)
        return text[start : start + length]

    def log_uniform(most):
        return round(math.exp(rng.uniform(0, math.log(most))))

    systems = [excerpt(length) for length in SYSTEM_PROMPTS]
    prefixes = [[], *(system + excerpt(length) for system in systems for length in DOCUMENTS)]
    requests = []
    for _ in range(count):
        kind = rng.random()
        prompt = excerpt(log_uniform(3500)) if kind < 0.1 else rng.choice(prefixes) + excerpt(log_uniform(300))
        if rng.random() < 0.1:  # It asks for more than it waits for, and leaves while queued, in prefill or decoding.
            requests.append(Request(prompt, 500, patience=rng.uniform(0, 1)))
        else:  # Only an answer that outgrows its pages can cause a preemption.
            new_tokens = rng.randint(100, 400) if rng.random() < 0.25 else log_uniform(24)
            requests.append(Request(prompt, new_tokens, patience=None))
    return requests


def play(url, requests):
    """Fills in the answers of the requests whose clients wait."""

    async def complete(session, request):
        # Five log-probabilities are what vLLM's warm-up compiles its sampler for.
        body = {"prompt": request.prompt, "max_tokens": request.new_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True}
        async with session.post(f"{url}/v1/completions", json=body) as response:
            assert response.ok, await response.text()
            [choice] = (await response.json())["choices"]
        request.tokens, request.logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]

    async def client(session, queue):
        for request in queue:
            try:
                await asyncio.wait_for(complete(session, request), request.patience or STALL_SECONDS)
            except TimeoutError:
                assert request.patience, f"a request got no answer in {STALL_SECONDS} s"

    async def clients():
        queue = iter(requests)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session, queue) for _ in range(CLIENTS)))

    asyncio.run(clients())
