"""Several streams as one, in the order in which their items come. One's failure ends them all."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


def merge(streams: list[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    return streams[0] if len(streams) == 1 else _interleave(streams)


async def _interleave(streams: list[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    arrivals: asyncio.Queue[T | asyncio.Task[None]] = asyncio.Queue()

    async def pump(stream: AsyncGenerator[T, None]) -> None:
        async with aclosing(stream):
            async for item in stream:
                arrivals.put_nowait(item)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    for task in pumps:
        task.add_done_callback(arrivals.put_nowait)
    try:
        for _ in pumps:
            while not isinstance(arrival := await arrivals.get(), asyncio.Task):
                yield arrival
            arrival.result()
    finally:
        for task in pumps:
            task.cancel()
