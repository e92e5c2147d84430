"""The scheduler's state for one request."""

from array import array
from enum import Enum, auto

from disagg.cache.manager import Allocation
from disagg.prompt import BlockHashes
from disagg.protocol import AddRequest, Logprobs
from disagg.scheduler.mask_jobs import ConstraintState


class SequenceStatus(Enum):
    WAITING = auto()  # in the queue, with no blocks
    RESERVED = auto()  # has a batch slot and blocks, and waits for KV from another engine
    RUNNING = auto()
    PREEMPTED = auto()  # back in the queue, to be recomputed
    FINISHED = auto()  # it keeps its blocks until no launched step uses them


_NEXT_STATUSES = {
    SequenceStatus.WAITING: {SequenceStatus.RESERVED, SequenceStatus.RUNNING, SequenceStatus.FINISHED},
    SequenceStatus.RESERVED: {SequenceStatus.RUNNING, SequenceStatus.FINISHED},
    SequenceStatus.RUNNING: {SequenceStatus.PREEMPTED, SequenceStatus.FINISHED},
    SequenceStatus.PREEMPTED: {SequenceStatus.RUNNING, SequenceStatus.FINISHED},
    SequenceStatus.FINISHED: set(),
}


class Sequence:
    def __init__(self, request: AddRequest, owner: str, block_size: int, is_pipelined: bool = False) -> None:
        self.id = request.id
        self.request_id = request.request_id
        self.params = request.params
        self.owner = owner  # the connection that gets its outputs
        self.tenant = request.tenant
        self.queue_order = (request.params.priority, 0)  # the lowest is served first
        self.is_prefill_only = request.send_to is not None  # it finishes at its first token, and decode takes over
        # With pipeline stages, only the last has the sampled token, so the next step waits until the leader has it.
        self._waits_for_token = self.is_prefill_only or is_pipelined
        self.keeps_itl_target = request.keeps_itl_target
        self.status = SequenceStatus.WAITING
        self.arrival_time = 0.0

        self.token_ids = array("i", request.prompt.data)
        self.images = request.prompt.images
        self.adapter = request.prompt.adapter
        self.num_prompt_tokens = request.num_prompt_tokens
        self.num_submitted_tokens = len(self.token_ids)  # more than the prompt, if this resumes an earlier attempt
        self.num_computed_tokens = 0  # their KV is in the cache, or will be before any later step runs
        self.most_computed_tokens = 0  # its peak, which a preemption does not reset
        self.num_pending_tokens = 0  # tokens that steps in flight are sampling, so not in token_ids yet
        self.num_pending_drafts = 0  # that steps in flight are verifying; each adds a token if it is accepted
        self.num_steps_in_flight = 0
        self.num_overtaking_tokens = 0  # given to shorter prompts while this one was the oldest
        self.num_expected_cached_tokens = 0  # its prefix hit when it arrived
        self.constraint: ConstraintState | None = None
        self.must_restart = False  # its recurrent state includes a token that must be recomputed
        self.accepted_tokens: tuple[int, ...] = ()  # see Chunk; kept until its next chunk is planned

        self.block_hashes = BlockHashes(request.prompt.root_hash, self.token_ids, block_size, self.images)
        self.allocation: Allocation | None = None
        self.capacity_in_runner = 0  # the tokens that the runner's block tables cover; 0 if it lacks the sequence

        # Collected chunk by chunk, and sent with the first token. None if they are not wanted, or have been sent.
        self.prompt_logprobs: list[Logprobs] | None = None
        if self.params.prompt_logprobs is not None and not request.receive_from and not self.num_output_tokens:
            self.prompt_logprobs = []

    def set_status(self, status: SequenceStatus) -> None:
        assert status in _NEXT_STATUSES[self.status], f"a sequence cannot go from {self.status.name} to {status.name}"
        self.status = status

    @property
    def blocks(self) -> Allocation:
        assert self.allocation, f"a sequence that is {self.status.name} has no blocks"
        return self.allocation

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def is_new(self) -> bool:
        """Whether it has never been admitted, and no earlier attempt has begun its answer."""
        return self.status is SequenceStatus.WAITING and not self.num_output_tokens

    @property
    def num_schedulable_tokens(self) -> int:
        """How many of its tokens the next step could compute."""
        if self.status is not SequenceStatus.RUNNING or self.must_restart:
            return 0
        if self.num_pending_tokens:
            most_tokens = self.num_output_tokens + self.num_pending_tokens + self.num_pending_drafts
            if most_tokens >= self.params.max_tokens or self._waits_for_token:
                return 0
        num_tokens = len(self.token_ids) + self.num_pending_tokens - self.num_computed_tokens
        if num_tokens == 1 and self.constraint and self.constraint.is_deferred:
            return 0
        return num_tokens

    @property
    def num_remaining_tokens(self) -> int:
        """The tokens to compute before it samples. This is an estimate while the sequence is waiting."""
        done = self.num_computed_tokens if self.allocation else self.num_expected_cached_tokens
        return len(self.token_ids) - done

    @property
    def num_queued_tokens(self) -> int:
        """The prompt tokens that it has yet to compute, or to reserve blocks for. Routers count these as load."""
        if self.status is SequenceStatus.RESERVED or len(self.token_ids) > self.num_submitted_tokens:
            return 0
        return max(self.num_remaining_tokens, 0)

    @property
    def is_streaming(self) -> bool:
        """Whether its client has a token, or is about to, so that inter-token latency on this engine matters."""
        has_token = self.num_pending_tokens or len(self.token_ids) > self.num_submitted_tokens
        return bool(has_token) and not self.is_prefill_only

    @property
    def max_reusable_tokens(self) -> int:
        """The longest prefix hit that it can use. A token whose logits are needed must be computed."""
        return len(self.token_ids) - 1 if self.prompt_logprobs is None else 0

    def take_new_blocks(self) -> tuple[bytes, ...]:
        """The entries that the runner's block tables lack, for a chunk."""
        old_capacity, self.capacity_in_runner = self.capacity_in_runner, self.blocks.capacity
        return self.blocks.to_bytes(old_capacity) if self.capacity_in_runner > old_capacity else ()

    def append_token(self, token: int) -> str | None:
        """Returns the finish reason, if this token ends the sequence."""
        self.token_ids.append(token)
        if token in self.params.stop_tokens:
            return "stop"
        if self.num_output_tokens >= self.params.max_tokens:
            return "length"
        return None
