"""What the router and an engine say to each other. An engine is one scheduler with its TP group.

A hand-off: the router submits a sequence to both sides. Decode answers Reserved, which the router passes to
prefill as Want. Prefill streams the KV and answers with the first Token, which the router passes to decode as
Resume. Abort ends a sequence on either side at any stage.
"""

from msgspec import Struct

from kv_transfer.messages import LinkReady, Message, RankCard, TransferFailed


class Sampling(Struct, frozen=True, omit_defaults=True):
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
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Logprobs(Struct, frozen=True, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Submit(Message, frozen=True):
    id: int  # of this attempt; also names its hand-off
    label: str  # the client's request id, for logs
    tokens: bytes  # int32: the prompt, then whatever an earlier attempt generated
    prompt_len: int
    sampling: Sampling
    salt: str = ""
    send_to: str | None = None
    receive_from: str | None = None


class Want(Message, frozen=True):
    id: int
    start: int  # decode has the tokens before this in its prefix cache


class Resume(Message, frozen=True):
    id: int
    token: int


class Abort(Message, frozen=True):
    id: int


class Link(Message, frozen=True):
    peer: str
    cards: tuple[RankCard, ...]
    sending: bool


class Unlink(Message, frozen=True):
    peer: str


class Hello(Message, frozen=True):
    cards: tuple[RankCard, ...]
    block_size: int
    total_blocks: int
    dtype: str
    prefix_caching: bool


class Started(Message, frozen=True):
    """The sequence has left the queue and is being computed."""

    id: int
    cached_tokens: int


class Reserved(Message, frozen=True):
    id: int
    start: int


class Received(Message, frozen=True):
    id: int


class Token(Message, frozen=True):
    id: int
    token: int
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first token, for every prompt token but the first


class Totals(Struct):
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_recomputed: int = 0
    kv_tokens_received: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0


class Stats(Message, frozen=True):
    free_blocks: int = 0
    running: int = 0
    waiting: int = 0
    staging_in_use: int = 0
    totals: Totals | None = None


Order = Submit | Want | Resume | Abort | Link | Unlink
Progress = Started | Reserved | Received | Token | TransferFailed
Report = Progress | Hello | Stats | LinkReady
