"""vLLM's CPU worker, less everything that needs its CPU build. Importing it replaces PyTorch's streams and events."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.v1.attention.ops.dcp import CorrectAttnCPOutKernel
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.worker_base import CompilationTimes


class InterpreterWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super(CPUWorker, self).__init__(*args, **kwargs)  # CPUWorker's own binds memory with a compiled operator.
        # The combine of decode context parallelism counts these, and an interpreted kernel lists none.
        CorrectAttnCPOutKernel.kernel.constexprs = ()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Runs one step, as the GPU worker does, so that what the first step logs or refuses belongs to start-up."""
        self.model_runner._dummy_run(1)
        return super().compile_or_warm_up_model()
