"""The scheduler's output for a step, and the model runner's result.

The runner keeps each sequence's tokens, sampling parameters and block tables, so a plan holds only what has changed.
"""

from msgspec import Struct, field

from disagg.images import Image
from disagg.protocol import Logprobs, SamplingParams
from kv_transfer.messages import Message

NO_TOKEN = -1  # the sampler returns this if the logits are NaN or infinite
MAX_DRAFTS = 8  # for one sequence in one step
MAX_DRAFT_ROWS = 512  # the most tokens in a step with drafts, which always has a decode graph
MAX_SHARED_PREFIXES = 3  # nested ones, that a decode can be in


class NewSequence(Struct, frozen=True, array_like=True):
    """A sequence that the runner does not have yet, or has dropped because it was preempted."""

    id: int
    token_ids: bytes  # int32: every token so far
    num_prompt_tokens: int
    params: SamplingParams
    images: tuple[Image, ...] = ()
    adapter: str = ""


class Chunk(Struct, frozen=True, array_like=True):
    """The consecutive tokens of one sequence that a step computes: a prefill chunk, or one token to decode."""

    id: int  # of the sequence
    start: int  # the position of its first token
    num_tokens: int
    sample: bool  # the chunk reaches the sequence's end, so the next token is sampled
    new_blocks: tuple[bytes, ...] = ()  # int32 ids to append to each cache group's block table
    num_prompt_logprobs: int = 0  # for this many of its tokens, report the logprob of the prompt's next token
    accepted_tokens: tuple[int, ...] = ()  # with pipeline stages, the tokens that the sequence's last step output
    max_lead: int = 0  # its drafts in the step in flight; the device adds those that are accepted to `start`
    depth: int = 0  # set only by `draft_row`

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def draft_row(self, depth: int) -> "Chunk":
        """The row of a decode's draft number `depth`, as a chunk. Depth 0 is the sequence's last token."""
        return Chunk(self.id, self.start + depth, 1, True, max_lead=self.max_lead, depth=depth)


class SharedPrefix(Struct, frozen=True, array_like=True):
    """Whole blocks of KV that several decodes have in common, and which the step reads once."""

    ids: tuple[int, ...]  # of the sequences
    start: int  # the first position: 0, or the `end` of an earlier SharedPrefix that has all of these sequences
    end: int


class Encode(Struct, frozen=True, array_like=True):
    """The next layers of the vision tower for one image."""

    key: bytes  # in the encoder cache
    image: Image
    num_layers: int
    pixels: tuple[bytes, ...] = ()  # the pieces of uint8 [height, width, 3]; empty if an earlier step began the image


class ImageUse(Struct, frozen=True, array_like=True):
    """A sequence's chunk has tokens of this image."""

    id: int  # of the sequence
    image: int  # its index in the sequence's images
    key: bytes


class ImagePlan(Struct, frozen=True, array_like=True):
    encodes: tuple[Encode, ...]  # they run before the language model
    uses: tuple[ImageUse, ...]
    cached: dict[bytes, int]  # how many of each image's last tokens the encoder cache keeps
    flops: int  # of `encodes`


class StepPlan(Message, frozen=True):
    chunks: tuple[Chunk, ...] = ()  # one-token chunks come first
    new_sequences: tuple[NewSequence, ...] = ()
    removed_ids: tuple[int, ...] = ()  # dropped before the new ones are added
    needs_masks: bool = False  # a TokenMasks follows, which sampling must wait for
    num_drafts: int = 0  # for each chunk; if not 0, all chunks are decodes
    # Set only for data-parallel ranks that share experts (see core/lockstep.py):
    dp_max_tokens: int = 0  # the most tokens that any rank has in this step
    dp_all_decode: bool = False  # whether every rank only decodes
    dp_half_tokens: int = 0  # if set, every rank splits an eager step in two, and no half is longer than this
    dp_max_decodes: int | None = None  # the most that any rank has; None unless every rank's step suits a mixed graph
    dp_shares_prefixes: bool = False  # whether any rank has `shared_prefixes`
    images: ImagePlan | None = None
    shared_prefixes: tuple[SharedPrefix, ...] = ()

    @property
    def num_tokens(self) -> int:
        if self.images and not self.chunks:  # a step that only encodes still runs a row of padding
            return 1
        return sum(chunk.num_tokens for chunk in self.chunks) + self.num_drafts * len(self.chunks)

    @property
    def chunks_with_drafts(self) -> tuple[Chunk, ...]:
        """The chunks in the order of the batch's rows, where each decode is followed by its drafts."""
        if not self.num_drafts:
            return self.chunks
        return tuple(chunk.draft_row(depth) for chunk in self.chunks for depth in range(1 + self.num_drafts))

    @property
    def only_decodes(self) -> bool:
        return not self.images and all(chunk.num_tokens == 1 and not chunk.num_prompt_logprobs for chunk in self.chunks)


class TokenMasks(Message, frozen=True):
    """The token bitmasks of a step's constrained sequences, which are computed during its forward pass."""

    sequence_ids: tuple[int, ...] = ()  # a sequence that appears n times has masks for its first n rows
    masks: bytes = b""  # uint8 [sequences, ceil(vocab / 8)]: a bit for each token, set if it is allowed
    skipped_ids: tuple[int, ...] = ()  # sequences whose masks were late, so they sample nothing in this step


class StepResult(Message, frozen=True):
    """Each field is keyed by sequence id. A sequence's tokens are its accepted drafts, and one more."""

    token_ids: dict[int, list[int]]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # one for each token, if they are wanted
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
