"""What a scheduler gives its ranks: immutable plain data, with block tables as int32 bytes."""

from msgspec import Struct

from disagg.protocol import Link, Logprobs, Sampling, Unlink, Want
from kv_transfer.messages import Message


class Draw(Struct, frozen=True, array_like=True):
    """Sample the token that follows a chunk."""

    sampling: Sampling
    generated: int  # tokens before this one
    history: bytes = b""  # int32: every token so far, only if penalties need them


class Chunk(Struct, frozen=True, array_like=True):
    id: int
    tokens: list[int]  # -1 - n stands for the n-th draw of the previous step, which may still be running
    start: int
    blocks: bytes
    draw: Draw | None = None
    sends: bool = False
    targets: list[int] = []  # the prompt's next tokens, if their logprobs are wanted
    alternatives: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class StepPlan(Message, frozen=True):
    chunks: tuple[Chunk, ...]  # those of one token come first
    widest: int = 0  # with sharded experts, the most tokens that any data-parallel rank has in this step
    all_replay: bool = False  # and whether all can replay a graph: NCCL needs all to, or none

    @property
    def size(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def only_decodes(self) -> bool:
        return all(len(chunk.tokens) == 1 and not chunk.targets for chunk in self.chunks)


class StepResult(Struct):
    tokens: list[int]  # one for each draw
    logprobs: dict[int, Logprobs] = {}  # by sequence
    prompt_logprobs: dict[int, list[Logprobs]] = {}


class Send(Message, frozen=True):
    id: int
    peer: str
    blocks: bytes
    tokens: int


class Receive(Message, frozen=True):
    id: int
    peer: str
    blocks: bytes
    tokens: tuple[int, int]


class Expect(Message, frozen=True):
    id: int


class Release(Message, frozen=True):
    id: int


TransferCommand = Link | Unlink | Send | Want | Receive | Expect | Release
