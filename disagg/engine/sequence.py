"""One request as a scheduler sees it."""

from array import array

from disagg.engine.step import Chunk, Draw
from disagg.prefix import PrefixKeys
from disagg.protocol import Logprobs, Submit


class Sequence:
    def __init__(self, order: Submit, block_size: int) -> None:
        self.id, self.label, self.sampling, self.prompt_len = order.id, order.label, order.sampling, order.prompt_len
        self.send_to, self.receive_from = order.send_to, order.receive_from
        self.tokens = array("i", order.tokens)
        self.submitted = len(self.tokens)
        self.keys = PrefixKeys(self.tokens, block_size, order.salt)
        self.blocks = array("i")
        self.published = 0  # leading blocks that the prefix cache knows
        self.computed = 0  # tokens whose KV is in the cache, or will be before any later step runs
        self.lost = 0  # tokens that had been computed when it was preempted
        self.steps_in_flight = 0
        self.undelivered = 0  # draws of those steps
        self.last_draw = 0  # its place among the latest step's draws
        self.transferring = bool(order.send_to or order.receive_from)
        self.wanted_from: int | None = None
        self.ended = False
        self.prompt_logprobs: list[Logprobs] | None = None
        if order.sampling.prompt_logprobs is not None and not order.receive_from and not self.generated:
            self.prompt_logprobs = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def uncomputed(self) -> int:
        """Tokens that a step could take now."""
        length = len(self.tokens) + self.undelivered
        if length - self.prompt_len >= self.sampling.max_tokens or (self.send_to and length > self.submitted):
            return 0
        return length - self.computed

    @property
    def reusable(self) -> int:
        """Tokens that may come from the prefix cache: never the last, nor any whose logits are wanted."""
        return len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)

    def advance(self, count: int, draws_before: int) -> Chunk:
        start, end = self.computed, self.computed + count
        pending = [-1 - self.last_draw] * self.undelivered
        draw = None
        if end == len(self.tokens) + self.undelivered:
            history = (self.tokens + array("i", pending)).tobytes() if self.sampling.penalizes else b""
            draw = Draw(self.sampling, end - self.prompt_len, history)
            self.undelivered += 1
            self.last_draw = draws_before
        scored = self.prompt_logprobs is not None
        self.computed = end
        self.steps_in_flight += 1
        return Chunk(
            self.id,
            self.tokens[start:end].tolist() + pending,
            start,
            self.blocks.tobytes(),
            draw,
            self.send_to is not None,
            self.tokens[start + 1 : end + 1].tolist() if scored else [],
            self.sampling.prompt_logprobs or 0,
        )

    def append(self, token: int) -> str | None:
        """Returns the reason to finish, if there is one."""
        self.tokens.append(token)
        if token in self.sampling.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.sampling.max_tokens else None
