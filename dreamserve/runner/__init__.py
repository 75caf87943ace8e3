"""One device: its KV cache and who holds which block, the memory plan, warm-up, and the second rank."""
