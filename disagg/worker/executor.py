"""The work that every rank does, leader or follower: running steps, and streaming their KV while they run."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import suppress

from disagg.runner.model_runner import ModelRunner
from disagg.runner.outputs import Step
from disagg.worker.pipeline import Pipeline
from kv_transfer.connector import Connector

IDLE_POLL_SECONDS = 0.05
GIL_PAUSE_SECONDS = 1e-4  # a spinning loop would keep the GIL from the disk cache's threads


class Executor:
    def __init__(self, runner: ModelRunner, connector: Connector, pipeline: Pipeline | None = None) -> None:
        self.runner = runner
        self.connector = connector
        self.pipeline = pipeline
        self._message_arrived = asyncio.Event()
        # Even the shortest sleep delays each stage of a hand-off, and a GPU's host has cores to spare for spinning.
        # On the CPU, spinning would take time from the other ranks.
        self._busy_poll_seconds = 0.0 if connector.paths.device.type == "cuda" else 1e-3

    async def run_layers(self, step: Step) -> AsyncIterator[None]:
        """Launches a forward pass a layer or a graph at a time, and yields after each so that the caller can poll."""
        first_layer = self.runner.first_layer
        num_rows = max(1, step.plan.num_tokens)  # without a graph's padding, which may differ between stages
        if self.pipeline and first_layer:
            arriving = self.pipeline.start_receiving(step.forward.hidden[:num_rows])
            while not arriving.is_done():  # keep polling, as the previous chunk's KV is still being sent
                await self.sleep(steps_in_flight=True)
                yield
            arriving.wait()
        sender = self.connector.sender
        sending = [chunk for chunk in step.plan.chunks if sender.is_open(chunk.id)]
        while not step.forward.finished:
            step.forward.advance()
            if sending:
                # The connector counts layers within each cache group.
                end_layer = first_layer + step.forward.num_layers_done
                layers_by_group = [bisect_left(group.layers, end_layer) for group in self.runner.groups]
                for chunk in sending:
                    ends = self.runner.groups.transfer_ends(chunk.end, is_whole_prompt=chunk.sample)
                    sender.on_layers_launched(chunk.id, ends, layers_by_group)
            await asyncio.sleep(0)  # one iteration of the event loop; handling a message takes about three
            yield
        if self.pipeline:
            self.pipeline.send(step.forward.hidden[:num_rows])

    def wake(self) -> None:
        self._message_arrived.set()

    async def sleep(self, steps_in_flight: bool) -> None:
        """Waits until `wake` is called, or it is time to poll the device and the connector again."""
        seconds = self._busy_poll_seconds if steps_in_flight or self.connector.busy else IDLE_POLL_SECONDS
        if seconds and not self._message_arrived.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._message_arrived.wait()
        else:
            if self.connector.waits_for_disk and not seconds:
                time.sleep(GIL_PAUSE_SECONDS)
            await asyncio.sleep(0)
        self._message_arrived.clear()
