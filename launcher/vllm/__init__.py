"""Runs each instance as a `vllm serve`, which may live in another environment: nothing here imports vLLM."""
