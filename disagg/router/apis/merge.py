"""Runs the choices of one request together."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from disagg.tasks import run_all

OutputT = TypeVar("OutputT")


def merge_streams(streams: list[AsyncGenerator[OutputT, None]]) -> AsyncGenerator[OutputT, None]:
    """Yields the streams' outputs as they arrive. An error in one stream cancels the others."""
    return streams[0] if len(streams) == 1 else _interleave(streams)


async def _interleave(streams: list[AsyncGenerator[OutputT, None]]) -> AsyncGenerator[OutputT, None]:
    queue: asyncio.Queue[OutputT | asyncio.Task[list[None]]] = asyncio.Queue()

    async def forward(stream: AsyncGenerator[OutputT, None]) -> None:
        async with aclosing(stream):
            async for output in stream:
                queue.put_nowait(output)

    # `run_all` has its own task. If its TaskGroup enclosed the `yield`, a failing stream would cancel our caller.
    task = asyncio.create_task(run_all(map(forward, streams)))
    task.add_done_callback(queue.put_nowait)  # the finished task marks the end of the queue
    try:
        while True:
            item = await queue.get()
            if isinstance(item, asyncio.Task):
                item.result()  # raises a stream's error
                return
            yield item
    finally:
        task.cancel()
