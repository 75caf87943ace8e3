"""A session-aware policy server for autoregressive-diffusion robot models."""
