"""What the scheduler gives the model runner for a step, and what comes back.

The runner keeps each sequence's tokens, sampling parameters and block tables, so a plan says only what has changed.
"""

from msgspec import Struct, field

from disagg.protocol import Logprobs, SamplingParams
from kv_transfer.messages import Message

NO_TOKEN = -1  # sampled from logits that are NaN or infinite


class NewSequence(Struct, frozen=True, array_like=True):
    """A sequence that the runner does not have yet, or has dropped because it was preempted."""

    id: int
    token_ids: bytes  # int32: every token so far
    num_prompt_tokens: int
    params: SamplingParams


class Chunk(Struct, frozen=True, array_like=True):
    """The consecutive tokens of one sequence that a step computes: a part of a prompt, or one token to decode."""

    id: int  # the sequence's
    start: int  # the position of its first token
    num_tokens: int
    sample: bool  # the chunk reaches the sequence's end, so the next token is sampled
    new_blocks: tuple[bytes, ...] = ()  # int32 ids to append to each cache group's block table
    num_prompt_logprobs: int = 0  # for this many of its tokens, report the logprob of the prompt's next token
    draft_token: int | None = None  # its token is a guess at what the chunk before it will sample
    # What the sequence's last step output, where the device does not know: after drafts, or in a pipeline.
    accepted_tokens: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


class StepPlan(Message, frozen=True):
    chunks: tuple[Chunk, ...] = ()  # those of one token come first
    new_sequences: tuple[NewSequence, ...] = ()
    removed_ids: tuple[int, ...] = ()  # dropped before the new ones are added
    needs_masks: bool = False  # a TokenMasks follows, which sampling must wait for
    # Set only for data-parallel ranks that share experts (see core/lockstep.py):
    dp_max_tokens: int = 0  # the most tokens that any rank has in this step
    dp_all_decode: bool = False  # whether every rank only decodes
    dp_half_tokens: int = 0  # if set, every rank splits an eager step in two, and no half is longer than this

    @property
    def num_tokens(self) -> int:
        return sum(chunk.num_tokens for chunk in self.chunks)

    @property
    def only_decodes(self) -> bool:
        return all(chunk.num_tokens == 1 and not chunk.num_prompt_logprobs for chunk in self.chunks)


class TokenMasks(Message, frozen=True):
    """What the constrained sequences of a step may sample. It is made while the step's forward pass runs."""

    sequence_ids: tuple[int, ...] = ()  # one that comes n times gives the masks of its first n chunks
    masks: bytes = b""  # uint8 [sequences, ceil(vocab / 8)]: a bit for each token, set if it is allowed
    skipped_ids: tuple[int, ...] = ()  # these sample nothing after all


class StepResult(Message, frozen=True):
    """All by sequence id. A sequence with drafts has a token for each of its chunks."""

    token_ids: dict[int, list[int]]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # one for each token, if they are wanted
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
