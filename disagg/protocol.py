"""What the router and an engine say to each other. An engine is one scheduler with the ranks that it leads.

A hand-off goes like this:

1. The router sends AddRequest to prefill. When prefill answers Scheduled, the router sends AddRequest to decode too.
   So decode holds no blocks for a prompt that is still queued.
2. Decode answers BlocksReserved, which the router passes to prefill as StartTransfer.
3. Prefill streams the KV and answers with the first TokenOutput, which the router passes to decode as FirstToken.

Abort ends a sequence on either side, at any stage.
"""

from msgspec import Struct

from kv_transfer.messages import Link, LinkReady, Message, RankMetadata, TransferFailed, Unlink

TOKEN_BYTES = 4  # a list of token ids travels as int32
NO_TOKEN_FITS = "no_token_fits"
GRAMMAR_TOO_COSTLY = "grammar_too_costly"
NON_FINITE_LOGITS = "non_finite_logits"
FAILURES = (NO_TOKEN_FITS, GRAMMAR_TOO_COSTLY, NON_FINITE_LOGITS)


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
    grammar: str | None = None  # in llguidance's format; it holds from the first generated token
    grammar_seconds: float = 0.0  # that it took the router to compile
    priority: int = 0  # a lower one is scheduled first, and preempted last
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def has_constraints(self) -> bool:
        return bool(self.grammar is not None or self.allowed_token_ids or self.bad_words)


class Logprobs(Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


# From the router to an engine


class AddRequest(Message, frozen=True):
    id: int  # new for each attempt; it names the sequence and its hand-off
    request_id: str  # the client's, for logs
    token_ids: bytes  # int32: the prompt, then whatever an earlier attempt generated
    num_prompt_tokens: int
    params: SamplingParams
    cache_salt: str = ""
    send_to: str | None = None  # the decode engine, if this one only prefills
    receive_from: str | None = None  # the prefill engine, if this one only decodes
    queue_position: int = 0  # the lowest is served first; a request keeps it when it is sent again


class StartTransfer(Message, frozen=True):
    id: int
    cached_tokens: int  # decode has this many in its prefix cache, so they need not be sent


class FirstToken(Message, frozen=True):
    id: int
    token: int


class Abort(Message, frozen=True):
    id: int


EngineRequest = AddRequest | StartTransfer | FirstToken | Abort | Link | Unlink


# From an engine to the router


class EngineInfo(Message, frozen=True):
    """An engine's first message on each connection."""

    ranks: tuple[RankMetadata, ...]
    block_size: int
    total_blocks: int
    dtype: str
    kv_cache_dtype: str
    prefix_caching: bool


class Scheduled(Message, frozen=True):
    """The sequence has left the queue, and its prompt is being computed."""

    id: int
    cached_tokens: int


class BlocksReserved(Message, frozen=True):
    id: int
    cached_tokens: int


class ReservationRevoked(Message, frozen=True):
    """Decode needed the blocks for running sequences, and has dropped this one. Nothing failed: send it again."""

    id: int


class KVReceived(Message, frozen=True):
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
    preemptions: int = 0
    tokens_recomputed: int = 0
    kv_tokens_received: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    non_finite_logits: int = 0  # sequences that ended for that


class EngineStats(Message, frozen=True):
    """Sent whenever a figure changes."""

    free_blocks: int = 0
    running: int = 0
    waiting: int = 0
    staging_in_use: int = 0
    counters: EngineCounters | None = None


class CacheChanged(Message, frozen=True):
    """Blocks that its prefix cache has gained and lost, in either tier. The first on a connection lists them all."""

    added: list[int]  # short hashes (see cache/block_pool.py)
    removed: list[int]


RequestUpdate = Scheduled | BlocksReserved | ReservationRevoked | KVReceived | TokenOutput | TransferFailed
EngineOutput = RequestUpdate | EngineInfo | EngineStats | CacheChanged | LinkReady
