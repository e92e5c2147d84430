"""What a router knows of one built-in engine's load and prefix cache, and what that engine would cost a request.

Load and cache hits are both counted in tokens, so they can be added. Nothing here does any I/O.
"""

from bisect import bisect_left

from disagg.protocol import CacheChanged, EngineInfo, EngineStats, OtherLoad

# What a running sequence costs the others on its engine, in tokens. It makes a popular prefix spread to other engines.
RUNNING_SEQUENCE_COST = 256


class EngineView:
    """A router counts its own requests as it sends them. The engine reports those of the other routers."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.stats = EngineStats()
        self.other_load = OtherLoad()
        self.prompt_attempts: set[int] = set()  # the attempts whose prompt it has yet to compute itself
        self._pending_tokens: dict[int, int] = {}  # by attempt: prompt tokens yet to be computed or given blocks
        self._cached_blocks: set[int] = set()  # short hashes, as the engine reports them
        # The hashes of blocks that it will cache once it has got to the prompts that it has been sent
        self._coming_blocks: set[int] = set()
        self._coming_by_attempt: dict[int, list[int]] = {}

    @property
    def own_queued_tokens(self) -> int:
        return sum(self._pending_tokens.values())

    @property
    def queued_tokens(self) -> int:
        return self.own_queued_tokens + self.other_load.queued_tokens

    def prefill_cost(self, block_hashes: list[int], num_tokens: int) -> int:
        """The tokens that the engine must get through before such a prompt has its first token."""
        return self.queued_tokens + self.uncached_tokens(block_hashes, num_tokens)

    def decode_cost(self, block_hashes: list[int], num_tokens: int) -> int:
        """The engine's load with such a prompt added, less the room in its KV cache."""
        num_sequences = len(self._coming_by_attempt) + self.other_load.sequences
        load = self.prefill_cost(block_hashes, num_tokens) + RUNNING_SEQUENCE_COST * num_sequences
        return load - self.stats.free_blocks * self.info.block_size

    def uncached_tokens(self, block_hashes: list[int], num_tokens: int) -> int:
        """How many of the tokens its prefix cache neither holds nor soon will."""
        num_blocks = min(len(block_hashes), (num_tokens - 1) // self.info.block_size)  # the last token is computed
        # A prefix is forgotten from its end, so the first miss can be found by bisection.
        return num_tokens - bisect_left(block_hashes, True, hi=num_blocks, key=self._lacks) * self.info.block_size

    def add_attempt(self, attempt: int, block_hashes: list[int], num_tokens: int) -> None:
        """Its blocks count as cached until it ends, so that a burst with one prefix goes to one engine."""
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
