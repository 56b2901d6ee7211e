import os
from functools import partial

import pytest

from vllm_paged_prefill_plugin.cli.bench.results import Result, Timing
from vllm_paged_prefill_plugin.cli.bench.worker import Worker


class HostTrial:
    """Needs no GPU: a contender returns its time."""

    def run(self, contenders, announce):
        timings = {}
        for name, contender in contenders.items():
            announce(name)
            timings[name] = Timing(contender(), 0, 0)
        return Result("case", 64, "BLNHC", 1, timings)


class OversizedTrial:
    def run(self, contenders, announce):
        raise MemoryError("too large")


def test_a_contender_that_ends_the_process_costs_only_its_own_result():
    worker = Worker()
    result = worker.run(HostTrial(), {"a": partial(int, 5), "b": partial(os._exit, 7), "c": partial(int, 9)})
    assert {name: timing.us for name, timing in result.timings.items()} == {"a": 5, "c": 9}
    assert result.crashes == {"b": "ended the measuring process with exit code 7"}
    with pytest.raises(MemoryError, match="too large"):
        worker.run(OversizedTrial(), {})
    assert worker.run(HostTrial(), {"b": partial(int, 3)}).time("b") == 3
