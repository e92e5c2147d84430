"""What routers and engines say to each other. An engine is one scheduler with the ranks that it leads.

A hand-off goes like this:

1. The router sends AddRequest to prefill, which opens a link to decode if it has none (see core/links.py).
2. When prefill answers Scheduled, the router sends AddRequest to decode too. So decode holds no blocks for a prompt
   that is still queued.
3. Decode reserves blocks, and sends StartTransfer to prefill.
4. Prefill streams the KV. It sends its token to the router as TokenOutput, and to decode as FirstToken.

An engine that is to compute a prompt may first fetch its prefix from another engine:

1. The router names the source in AddRequest, and has the source open a link if there is none.
2. Once the engine has room for the sequence, it sends PrefixRequest. The source pins what it has, and answers
   PrefixOffer.
3. The engine reserves blocks, and sends StartTransfer. The source streams the KV.

A prompt names its images, but does not carry them. An engine that must encode one sends PixelsWanted, and the router
answers with Pixels. So an image whose KV is cached or handed over is neither decoded nor sent.

Abort ends a sequence or a fetch on either side, at any stage.
"""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from disagg.prompt import Prompt
from disagg.settings import Address, LogprobsMode
from kv_transfer.messages import Message, PathName, RankMetadata, TransferFailed

ENGINE_CALLER = "engine"  # the name under which one engine calls another
NO_TOKEN_FITS = "no_token_fits"
GRAMMAR_TOO_COSTLY = "grammar_too_costly"
NON_FINITE_LOGITS = "non_finite_logits"
FAILURES = (NO_TOKEN_FITS, GRAMMAR_TOO_COSTLY, NON_FINITE_LOGITS)
FIRST_RETRY_SECONDS = 1.0
MAX_RETRY_SECONDS = 30.0


def retry_delay(num_failures: int) -> float:
    """The backoff before a link is tried again, after this many consecutive failures."""
    return min(FIRST_RETRY_SECONDS * 2.0 ** min(num_failures - 1, 32), MAX_RETRY_SECONDS)


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    seed: int = 0
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the answer must not contain
    grammar: str | None = None  # in llguidance's format; it applies from the first generated token
    grammar_seconds: float = 0.0  # how long the router took to compile the grammar
    priority: int = 0  # a lower one is scheduled first, and preempted last
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def has_constraints(self) -> bool:
        return bool(self.grammar is not None or self.allowed_token_ids or self.bad_words)


class Logprobs(Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Peer(Struct, frozen=True, array_like=True):
    """What one engine needs to connect to another."""

    key: str  # as in its EngineInfo
    address: Address


# From a router to an engine


class AddRequest(Message, frozen=True):
    id: int  # new for each attempt; it names the sequence and its hand-off
    request_id: str  # the client's, for logs
    prompt: Prompt  # the client's prompt, followed by whatever earlier attempts generated
    num_prompt_tokens: int  # the length of the client's prompt
    params: SamplingParams
    send_to: Peer | None = None  # the decode engine, if this one only prefills
    receive_from: str | None = None  # the key of the prefill engine, if this one only decodes
    fetch_from: str | None = None  # the key of an engine that has more of the prompt in its prefix cache
    tenant: str = ""  # for fair queuing
    is_retry: bool = False  # it has already waited in a queue, so it goes to the front
    keeps_itl_target: bool = False  # even while no stream is running, as a hand-off may start one at any time


class Abort(Message, frozen=True):
    id: int


class Pixels(Message, frozen=True):
    """The next piece of an image, in answer to PixelsWanted."""

    id: int
    image: int  # its index in the prompt's images
    offset: int
    data: bytes  # of uint8 [height, width, 3]


class OpenLink(Message, frozen=True):
    """Open a link for sending KV to this engine, unless there is one."""

    peer: Peer


class CloseLink(Message, frozen=True):
    receiver: str  # its key


EngineRequest = AddRequest | Abort | Pixels | OpenLink | CloseLink


# From an engine to a router


class EngineInfo(Message, frozen=True):
    """An engine's first message on each connection. It is sent again when the weights change."""

    key: str  # 12 random hex digits, new with each KV cache
    ranks: tuple[RankMetadata, ...]
    block_size: int
    total_blocks: int
    dtype: str
    kv_cache_dtype: str
    prefix_caching: bool
    weights: str = ""  # their fingerprint, which every prompt for this engine must have
    # For placement:
    num_ranks: int = 1
    max_num_seqs: int = 256
    itl_target: float | None = None  # in seconds
    chunk_tokens: int = 4096  # a typical prefill chunk, where the ITL target does not limit it
    token_bytes: int = 0  # the KV of one token, on one rank
    # A prefix can be reused only where a window or a state has a snapshot: its last blocks, over this many tokens.
    snapshot_tokens: int = 0
    snapshot_block_size: int = 0


class Scheduled(Message, frozen=True):
    """The sequence has left the queue, and its prompt is being computed."""

    id: int
    cached_tokens: int


class PromptProgress(Message, frozen=True):
    """A chunk of the prompt has been scheduled, and more remain."""

    id: int
    num_computed_tokens: int


class PixelsWanted(Message, frozen=True):
    id: int
    image: int  # its index in the prompt's images


class BlocksReserved(Message, frozen=True):
    id: int


class ReservationRevoked(Message, frozen=True):
    """The engine needed the sequence's blocks or cached prefix for others, or is suspended. Send it again."""

    id: int


class KVReceived(Message, frozen=True):
    """Decode has the KV and the first token, so it no longer needs prefill."""

    id: int


class TokenOutput(Message, frozen=True):
    id: int
    token: int
    finish_reason: str | None = None  # stop, length, or one of FAILURES, with which `token` means nothing
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first token, for every prompt token but the first


class EngineCounters(Struct):
    """Totals since the engine started."""

    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    prompt_tokens_from_host: int = 0  # the part of prompt_tokens_cached that came from the host cache
    prompt_tokens_from_disk: int = 0  # the part that came from the disk cache
    prompt_tokens_from_peer: int = 0  # the part that was fetched from another engine
    image_tokens_encoded: int = 0  # by the vision tower
    preemptions: int = 0
    tokens_recomputed: int = 0
    kv_tokens_received: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    non_finite_logits: int = 0  # sequences that failed because their logits were NaN or infinite


class ExpertImbalance(Message, frozen=True):
    """The recent load of the busiest expert, and of the busiest rank's experts, over the mean. 1 is perfectly even."""

    expert: float
    rank: float


class EngineStats(Message, frozen=True):
    """Sent whenever a value changes."""

    free_blocks: int = 0
    running: int = 0
    waiting: int = 0
    staging_in_use: int = 0
    counters: EngineCounters | None = None
    expert_imbalance: ExpertImbalance | None = None  # of the whole instance, if it shards its experts


class CacheLevel(IntEnum):
    DEVICE = 0
    HOST = 1
    DISK = 2


class StepTiming(Message, frozen=True):
    """What the engine's recent steps have taken, in seconds. The defaults stand in until it has run any."""

    step: float = 0.005  # with no work in it
    decode_step: float = 0.0  # with the running streams and no prompt; 0 if there are no streams
    prompt_token: float = 3e-5
    prompt_pair: float = 0.0  # a prompt token's attention to one earlier token
    most_pairs: int = 0  # in any of those steps; the last two figures are poor guides to much larger steps


class CacheChanged(Message, frozen=True):
    """Blocks that entered and left one level of the prefix cache. A level's first message lists every block."""

    added: list[int]  # short hashes (see prompt.py)
    removed: list[int]
    level: CacheLevel = CacheLevel.DEVICE
    are_snapshots: bool = False  # the blocks are those of a window or a state, and not of full attention


class LoadTimes(Message, frozen=True):
    """The seconds that the engine takes to load one block of a prefix. It is sent whenever it changes."""

    host: float = 0.0
    disk: float | None = None  # None if the engine would compute the block instead


class OtherLoad(Message, frozen=True):
    """The load that other routers have put on the engine. Each router tracks its own share without delay."""

    sequences: int = 0
    queued_tokens: int = 0  # prompt tokens yet to be computed or given blocks

    def __bool__(self) -> bool:
        return bool(self.sequences)


class LinkStatus(Message, frozen=True):
    """A link over which the engine sends KV. It is sent whenever it changes."""

    receiver: str  # its key
    # suspect: its last hand-off failed. retrying: it has just become unusable. down: it has stayed unusable.
    state: Literal["opening", "up", "suspect", "retrying", "down", "closed"]
    has_opened: bool = False  # at least once
    bytes_per_second: float | None = None
    path: PathName | None = None
    error: str | None = None


RequestUpdate = (
    (Scheduled | PromptProgress | PixelsWanted)
    | (BlocksReserved | ReservationRevoked | KVReceived)
    | (TokenOutput | TransferFailed)
)
EngineOutput = RequestUpdate | EngineInfo | EngineStats | StepTiming | CacheChanged | LoadTimes | OtherLoad | LinkStatus


# Between two engines


class LinkRequest(Message, frozen=True):
    sender: str  # its key
    receiver: str  # the key that it expects to find at this address
    ranks: tuple[RankMetadata, ...]


class LinkAccepted(Message, frozen=True):
    ranks: tuple[RankMetadata, ...] = ()
    error: str | None = None


class LinkTimed(Message, frozen=True):
    """The sender has measured the link's bandwidth, so the receiver may start to open its next link."""


class PrefixRequest(Message, frozen=True):
    id: int
    prompt: Prompt
    cached_tokens: int  # the receiver has this many already, so only a longer prefix helps


class PrefixOffer(Message, frozen=True):
    id: int
    num_tokens: int  # 0 if the source has nothing of use


class StartTransfer(Message, frozen=True):
    id: int
    cached_tokens: int  # the receiver has this many in its prefix cache, so they need not be sent


class FirstToken(Message, frozen=True):
    id: int
    token: int


# Decode tells prefill how each hand-off ended, and the two halves of a test hand-off report to each other.
PeerMessage = (
    (LinkRequest | LinkAccepted | LinkTimed)
    | (PrefixRequest | PrefixOffer | StartTransfer | FirstToken | Abort)
    | RequestUpdate
)
