"""A router's view of one built-in engine's load and prefix cache, and the cost of sending a request there.

Load and cache hits are both counted in tokens, so they can be added. Nothing here does any I/O.
"""

from bisect import bisect_left

from disagg.protocol import CacheChanged, EngineInfo, EngineStats, OtherLoad

# The load of one running sequence, in tokens. Without it, all requests with a popular prefix would go to one engine.
RUNNING_SEQUENCE_COST = 256


class EngineView:
    """A router counts its own requests as it sends them. The engine reports those of the other routers."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.stats = EngineStats()
        self.other_load = OtherLoad()
        self.prompt_attempts: set[int] = set()  # the attempts that are still waiting for prefill on this engine
        self._pending_tokens: dict[int, int] = {}  # by attempt: prompt tokens yet to be computed or given blocks
        self._cached_blocks: set[int] = set()  # short hashes, as the engine reports them
        # Blocks that the engine will have cached once it has processed the prompts already sent to it
        self._coming_blocks: set[int] = set()
        self._coming_by_attempt: dict[int, list[int]] = {}

    @property
    def own_queued_tokens(self) -> int:
        return sum(self._pending_tokens.values())

    @property
    def queued_tokens(self) -> int:
        return self.own_queued_tokens + self.other_load.queued_tokens

    def prefill_cost(self, block_hashes: list[int], num_tokens: int) -> int:
        """The tokens that the engine must prefill before this prompt gets its first token."""
        return self.queued_tokens + self.uncached_tokens(block_hashes, num_tokens)

    def decode_cost(self, block_hashes: list[int], num_tokens: int) -> int:
        """The engine's load with this prompt added, minus its free KV cache."""
        num_sequences = len(self._coming_by_attempt) + self.other_load.sequences
        load = self.prefill_cost(block_hashes, num_tokens) + RUNNING_SEQUENCE_COST * num_sequences
        return load - self.stats.free_blocks * self.info.block_size

    def uncached_tokens(self, block_hashes: list[int], num_tokens: int) -> int:
        """The prompt's tokens that are neither in the prefix cache nor in a prompt already sent to the engine."""
        num_blocks = min(len(block_hashes), (num_tokens - 1) // self.info.block_size)  # the last token is never a hit
        # A cached prefix is evicted from its end, so the first miss can be found by bisection.
        return num_tokens - bisect_left(block_hashes, True, hi=num_blocks, key=self._lacks) * self.info.block_size

    def add_attempt(self, attempt: int, block_hashes: list[int], num_tokens: int) -> None:
        """The attempt's blocks count as cached while it runs, so a burst that shares a prefix goes to one engine."""
        self._pending_tokens[attempt] = self.uncached_tokens(block_hashes, num_tokens)
        new = block_hashes[bisect_left(block_hashes, True, key=self._lacks) :]
        self._coming_by_attempt[attempt] = new
        self._coming_blocks.update(new)

    def on_prompt_done(self, attempt: int) -> None:
        """The engine has computed the attempt's prompt, or has reserved the blocks to receive it."""
        self._pending_tokens.pop(attempt, None)
        self.prompt_attempts.discard(attempt)

    def remove_attempt(self, attempt: int) -> None:
        self.on_prompt_done(attempt)
        self._coming_blocks.difference_update(self._coming_by_attempt.pop(attempt, ()))

    def on_cache_changed(self, change: CacheChanged) -> None:
        self._cached_blocks.update(change.added)
        self._cached_blocks.difference_update(change.removed)

    def _lacks(self, block_hash: int) -> bool:
        return block_hash not in self._cached_blocks and block_hash not in self._coming_blocks
