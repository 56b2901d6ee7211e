"""`vllm-paged-prefill eval`: the same text through this backend and through stock ones, and a verdict."""
