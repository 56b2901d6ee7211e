"""Top-k block-sparse attention: each token attends to the pages that were picked for it and its KV head."""
