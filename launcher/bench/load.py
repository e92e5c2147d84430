"""The load generator: it decides when each request is sent, to a real server or to a simulated one."""

import asyncio
import random
import time
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from launcher.api_client import Json
from launcher.bench.config import BenchOptions, Load
from launcher.bench.prompts import Vocabulary, random_prompt
from launcher.bench.workload import Conversation


@dataclass
class RequestTrace:
    """One streamed request, as the client saw it."""

    sent: float  # on the monotonic clock
    arrivals: list[float] = field(default_factory=list)  # arrival time of each chunk, in seconds after `sent`
    seconds: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    error: str | None = None

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies (ITL) in seconds, measured between streamed chunks."""
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def worst_itl(self) -> float:
        return max(self.itls, default=0.0)

    @property
    def tpot(self) -> float:
        """The time per output token (TPOT). It divides by tokens, since a chunk may hold several."""
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.output_tokens - 1)


OnFinished = Callable[[RequestTrace], object]


@dataclass(frozen=True)
class LoadGenerator:
    send: Callable[[Json], Awaitable[RequestTrace]]  # takes the body of a completion request
    vocabulary: Vocabulary
    options: BenchOptions

    async def run(self, conversations: Sequence[Conversation], load: Load, on_finished: OnFinished) -> None:
        """Starts the conversations a fixed number at a time, at Poisson arrival times, or at their own times."""
        unsent = iter(conversations)

        async def client() -> None:
            for conversation in unsent:
                await self._converse(conversation, on_finished)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(load.concurrency or 0, len(conversations))):
                tasks.create_task(client())
            if not load.concurrency:
                own_times = (conversation.start for conversation in conversations)
                starts = poisson_times(load.rate, self.options.seed) if load.rate else own_times
                began = time.monotonic()
                for conversation, start in zip(conversations, starts, strict=False):
                    await asyncio.sleep(began + start - time.monotonic())
                    tasks.create_task(self._converse(conversation, on_finished))

    async def _converse(self, conversation: Conversation, on_finished: OnFinished, delay: float = 0) -> None:
        if delay:
            await asyncio.sleep(delay)
        async with asyncio.TaskGroup() as tasks:
            for sub_agent in conversation.sub_agents:
                tasks.create_task(self._converse(sub_agent, on_finished, sub_agent.start))
            await self._send_turns(conversation, on_finished)

    async def _send_turns(self, conversation: Conversation, on_finished: OnFinished) -> None:
        extensions = {} if self.options.plain else _vllm_extensions(conversation)
        history = None
        for turn in conversation.turns:
            if turn.pause:
                await asyncio.sleep(turn.pause)
            body: Json = {**self.options.sampling, **turn.make_body(), **extensions}
            body.setdefault("temperature", 1 if body.keys() & {"top_p", "top_k", "min_p"} else 0)
            if history:
                body["prompt"] = history + body["prompt"]
            trace = await self.send(body)
            on_finished(trace)
            if conversation.appends_answers and turn is not conversation.turns[-1]:
                answer = trace.text if isinstance(body["prompt"], str) else array("i", trace.token_ids)
                # If no answer came, a random one keeps the later prompts at their lengths.
                history = body["prompt"] + (answer or random_prompt(self.vocabulary, body["max_tokens"]))


def _vllm_extensions(conversation: Conversation) -> Json:
    """Request fields that vLLM and our router accept, and OpenAI's API does not."""
    fields: Json = {"ignore_eos": True}
    if conversation.cache_salt:
        fields["cache_salt"] = conversation.cache_salt
    if conversation.appends_answers:
        fields["return_token_ids"] = True
    return fields


def poisson_times(rate: float, seed: int) -> Iterator[float]:
    rng = random.Random(seed)
    now = 0.0
    while True:
        yield now
        now += rng.expovariate(rate)
