"""A scheduler for the soak, which fills unused pages with NaN and logs the engine's memory.

With one GPU it shares a thread and a stream with the worker, so its writes land between two steps.
"""

import psutil
import torch
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

STEPS_BETWEEN_REPORTS = 20


class PoisoningScheduler(AsyncScheduler):
    """Poisons every page at first, the null page too, and later each as it is handed out or dropped for good."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        pool = self.kv_cache_manager.block_pool
        self._doomed, self._poisoned, self._steps = set(range(pool.num_gpu_blocks)), 0, 0
        self._layers = list(get_layers_from_vllm_config(self.vllm_config, Attention).values())
        assert self._layers, "the model is in another process"
        hand_out, take_back = pool.get_new_blocks, pool.free_blocks

        def get_new_blocks(count):
            blocks = hand_out(count)
            self._doomed.update(block.block_id for block in blocks)
            return blocks

        def free_blocks(blocks, *args, **kwargs):
            blocks = list(blocks)
            take_back(blocks, *args, **kwargs)
            self._doomed.update(block.block_id for block in blocks if block.ref_cnt == 0 and block.block_hash is None)

        pool.get_new_blocks, pool.free_blocks = get_new_blocks, free_blocks

    @torch.inference_mode()
    def schedule(self, *args, **kwargs):
        step = super().schedule(*args, **kwargs)
        if self._doomed:
            pages = async_tensor_h2d(list(self._doomed), self._layers[0].kv_cache.device, torch.int64)
            for layer in self._layers:
                layer.kv_cache.index_fill_(0, pages, torch.nan)
            self._poisoned += len(self._doomed)
            self._doomed.clear()
        if self._steps % STEPS_BETWEEN_REPORTS == 0:
            memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
            print("soak:", self._poisoned, *memory, flush=True)
        self._steps += 1
        return step
