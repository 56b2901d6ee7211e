"""`vllm-paged-prefill check`: what this backend would do with each of a model's layers. It reads no weights."""
