"""Logs the share of work that prefix sharing or skip-softmax saved, without ever waiting for the device."""

import time

import torch
from vllm import envs
from vllm.distributed.parallel_state import is_local_first_rank
from vllm.logger import init_logger

from vllm_paged_prefill_plugin import LOGGER_NAME

logger = init_logger(LOGGER_NAME)

SHARING = "prefix sharing saved %.1f%% of KV reads (%d of %d tokens)"
SKIPPING = "skip-softmax skipped %.1f%% of key tiles (%d of %d)"


class TallyLog:
    """Once per stats interval, queues a copy of a tally; a later step finds it done and reports it.

    The tally holds the work that was met so far, and the part of it that was saved.
    """

    def __init__(self, label: str, message: str, tally: torch.Tensor) -> None:
        self._label, self._message = label, message
        self._tally = tally
        self._host_tally = torch.zeros(tally.shape, dtype=tally.dtype, device="cpu", pin_memory=tally.is_cuda)
        self._copy: torch.cuda.Event | None = None
        self._interval = envs.VLLM_LOG_STATS_INTERVAL
        self._due = time.monotonic() + self._interval
        self._met = self._saved = 0

    def poll(self) -> None:
        if self._copy is not None and self._copy.query():
            self._copy = None
            self._report(*self._host_tally.tolist())
        if self._copy is None and (now := time.monotonic()) >= self._due:
            self._due = now + self._interval
            self._host_tally.copy_(self._tally, non_blocking=True)
            self._copy = torch.cuda.Event()
            self._copy.record()

    def _report(self, total_met: int, total_saved: int) -> None:
        met, saved = total_met - self._met, total_saved - self._saved
        self._met, self._saved = total_met, total_saved
        if saved and is_local_first_rank():
            logger.info("%s: %s", self._label, self._message % (100 * saved / met, saved, met))
