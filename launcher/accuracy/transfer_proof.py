"""Shows from decode's counters that it received the prompts' KV, and did not compute it."""

from dataclasses import dataclass

from launcher.measuring.status import Interval


@dataclass(frozen=True)
class TransferProof:
    kv_tokens_received: int
    prompt_tokens_computed: int  # by decode
    problem: str | None


def prove_transfer(interval: Interval, requests: int, uncached_tokens: int = 0) -> TransferProof:
    """`uncached_tokens` of the prompts cannot have been in decode's prefix cache, so they must have arrived."""
    received = interval.growth("kv_tokens_received", "decode")
    computed = interval.growth("prompt_tokens_computed", "decode", "colocated")
    allowed = requests if interval.after.engine == "vllm" else 0  # it recomputes each prompt's last token
    problem = None
    if interval.disturbed:
        problem = f"{', '.join(interval.disturbed)} restarted or left, so the transfer is not proven"
    elif computed > allowed:
        problem = f"decode computed {computed} prompt tokens itself (at most {allowed} allowed) and received {received}"
    elif received <= 0:
        problem = "decode received no KV"
    elif received < uncached_tokens - allowed:
        problem = f"decode received the KV of only {received} of {uncached_tokens} prompt tokens"
    return TransferProof(received, computed, problem)
