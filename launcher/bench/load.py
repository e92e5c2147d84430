"""Plays conversations against a server: a fixed number at once, or arriving at random."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence

from launcher.bench.options import BenchOptions
from launcher.bench.trace import Trace, send
from launcher.bench.workload import Conversation, Writer, join
from launcher.measuring.client import Client


class Load:
    def __init__(self, client: Client, options: BenchOptions, write: Writer, record: Callable[[Trace], object]) -> None:
        self._client, self._options, self._write, self._record = client, options, write, record

    async def play(self, conversations: Sequence[Conversation]) -> None:
        async with asyncio.TaskGroup() as tasks:
            if rate := self._options.rate:
                start = time.perf_counter()
                for conversation, due in zip(conversations, poisson_times(rate, self._options.seed), strict=False):
                    await asyncio.sleep(start + due - time.perf_counter())
                    tasks.create_task(self._converse(conversation))
            else:
                waiting = iter(conversations)
                for _ in conversations[: self._options.concurrency]:
                    tasks.create_task(self._take_turns(waiting))

    async def _take_turns(self, waiting: Iterator[Conversation]) -> None:
        for conversation in waiting:
            await self._converse(conversation)

    async def _converse(self, conversation: Conversation) -> None:
        extensions: dict[str, object] = {"ignore_eos": True}
        if conversation.cache_salt:
            extensions["cache_salt"] = conversation.cache_salt
        if len(conversation.turns) > 1:
            extensions["return_token_ids"] = True
        settings = {"max_tokens": self._options.output_tokens, "temperature": 0}
        said = None
        for turn in conversation.turns:
            body = settings | turn.model_dump(exclude_none=True) | ({} if self._options.plain else extensions)
            if said:
                body["prompt"] = join(said, turn.prompt)
            self._record(trace := await send(self._client, body))
            if turn is not conversation.turns[-1]:
                answer = trace.text if self._options.plain else trace.token_ids
                said = join(body["prompt"], answer or self._write(self._options.output_tokens))


def poisson_times(rate: float, seed: int) -> Iterator[float]:
    rng, now = random.Random(seed), 0.0
    while True:
        yield now
        now += rng.expovariate(rate)
