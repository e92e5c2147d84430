"""One request as a scheduler sees it."""

from array import array
from enum import Enum, auto

from disagg.cache.manager import Allocation
from disagg.prompt import BlockHashes
from disagg.protocol import AddRequest, Logprobs
from disagg.scheduler.drafter import NgramDrafter
from disagg.scheduler.mask_jobs import ConstraintState


class SequenceStatus(Enum):
    WAITING = auto()  # in the queue, with no blocks
    RESERVED = auto()  # has a batch slot and blocks, and waits for its hand-off to complete
    RUNNING = auto()
    PREEMPTED = auto()  # back in the queue, to be computed again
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
        # In a pipeline, only the last stage has a sampled token, so the next step waits until the host has it too.
        self._waits_for_token = self.is_prefill_only or is_pipelined
        self.status = SequenceStatus.WAITING

        self.token_ids = array("i", request.prompt.data)
        self.num_prompt_tokens = request.num_prompt_tokens
        self.num_submitted_tokens = len(self.token_ids)  # more than the prompt, if this resumes an earlier attempt
        self.num_computed_tokens = 0  # their KV is in the cache, or will be before any later step runs
        self.most_computed_tokens = 0  # before a preemption or a skipped sample set it back
        self.num_pending_tokens = 0  # being sampled by steps in flight, so not in token_ids yet
        self.num_steps_in_flight = 0
        self.num_overtaking_tokens = 0  # of shorter prompts that went ahead while this one was the oldest
        self.num_expected_cached_tokens = 0  # in the prefix cache when it arrived
        self.constraint: ConstraintState | None = None
        self.must_restart = False  # its recurrent state has passed a token whose sample was skipped
        self.drafter: NgramDrafter | None = None
        self.draft: list[int] = []  # that a step in flight is verifying
        self.num_valid_draft_tokens = 0  # a constraint may rule out the rest
        self.accepted_tokens: tuple[int, ...] = ()  # see Chunk; kept until its next chunk is planned

        self.block_hashes = BlockHashes(request.prompt.root_hash, self.token_ids, block_size)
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
    def num_schedulable_tokens(self) -> int:
        """The tokens that the next step could compute."""
        if self.status is not SequenceStatus.RUNNING or self.must_restart:
            return 0
        if self.num_pending_tokens:
            pending_is_last = self.num_output_tokens + self.num_pending_tokens >= self.params.max_tokens
            if pending_is_last or self._waits_for_token or self.draft:
                return 0
        num_tokens = len(self.token_ids) + self.num_pending_tokens - self.num_computed_tokens
        if num_tokens == 1 and self.constraint and self.constraint.holds_back:
            return 0
        return num_tokens

    @property
    def num_remaining_tokens(self) -> int:
        """To compute before it samples. It is an estimate while the sequence is in the queue."""
        done = self.num_computed_tokens if self.allocation else self.num_expected_cached_tokens
        return len(self.token_ids) - done

    @property
    def num_queued_tokens(self) -> int:
        """Of its prompt: those that have yet to be computed, or to be given blocks for a hand-off."""
        if self.status is SequenceStatus.RESERVED or len(self.token_ids) > self.num_submitted_tokens:
            return 0
        return max(self.num_remaining_tokens, 0)

    @property
    def is_streaming(self) -> bool:
        """Whether its client has a token, or is about to, and waits for the next one from this engine."""
        has_token = self.num_pending_tokens or len(self.token_ids) > self.num_submitted_tokens
        return bool(has_token) and not self.is_prefill_only

    @property
    def max_reusable_tokens(self) -> int:
        """The most that may come from the prefix cache. A token whose logits are needed must be computed."""
        return len(self.token_ids) - 1 if self.prompt_logprobs is None else 0

    def propose_draft(self) -> list[tuple[int, float]]:
        if not (self.drafter and self.is_streaming) or (self.constraint and not self.constraint.may_draft):
            return []
        return self.drafter.propose()[: self.params.max_tokens - self.num_output_tokens - 1]

    def verify_draft(self, sampled: list[int]) -> list[int]:
        """Takes what was sampled before and after each token of the draft. Returns those up to its first mistake."""
        num_right = 0
        while num_right < self.num_valid_draft_tokens and sampled[num_right] == self.draft[num_right]:
            num_right += 1
        self.draft = []
        self.num_computed_tokens += num_right
        self.accepted_tokens = tuple(sampled[: num_right + 1])
        return sampled[: num_right + 1]

    def append_token(self, token: int) -> str | None:
        """Returns the reason to finish, if there is one."""
        self.token_ids.append(token)
        if token in self.params.stop_tokens:
            return "stop"
        if self.num_output_tokens >= self.params.max_tokens:
            return "length"
        return None
