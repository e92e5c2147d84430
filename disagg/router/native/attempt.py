"""One try at a job on one pair of engines: the router's record of a hand-off."""

import asyncio
import secrets
import time
from dataclasses import dataclass

from disagg.protocol import Abort, Progress, Received, Reserved, Resume, Started, Submit, Token, Want
from disagg.router.native.engine_client import EngineClient
from disagg.router.native.job import Job
from disagg.router.native.placement import Placement
from kv_transfer.messages import TransferFailed


@dataclass(frozen=True)
class Setback:
    reason: str
    crashed: str | None = None  # the instance that died, if one did


class Attempt:
    """Reports are passed on as they are read, so a slow client never delays the engines."""

    def __init__(self, job: Job, placement: Placement) -> None:
        self._job, (self._prefill, self._decode) = job, placement
        self._id = secrets.randbits(63)
        self._awaited = {Token, Received}  # until both have come, prefill is still needed
        self.outcomes: asyncio.Queue[Token | Setback] = asyncio.Queue()
        prefill, decode = placement
        self._submit(prefill, send_to=decode.key if decode else None)
        if decode:
            self._submit(decode, receive_from=prefill.key)
        for engine in filter(None, placement):  # after the orders have left, as hashing takes time
            keys, length = job.keys(engine.hello.block_size), len(job.tokens)
            engine.backlog[self._id] = length - engine.cached(keys, length)
            engine.remember(keys, length)

    def heard(self, engine: EngineClient, report: Progress) -> None:
        job = self._job
        match report:
            case Token():
                self.outcomes.put_nowait(report)
                if report.finish_reason:
                    self.close()
                elif engine is self._prefill:
                    engine.backlog.pop(self._id, None)
                    if self._decode:
                        self._decode.send(Resume(self._id, report.token))
                        self._tick_off(Token)
            case Started(_, cached) if len(job.tokens) == job.prompt_len:
                job.mark("started")
                job.cached_tokens = cached
            case Reserved(_, start):
                engine.backlog.pop(self._id, None)
                self._prefill.send(Want(self._id, start))
            case Received():
                job.mark("received")
                self._tick_off(Received)
            case TransferFailed(_, reason):
                job.failed_on += [each.key for each in (self._prefill, self._decode) if each]
                self._fail(Setback(f"the KV transfer failed on {engine.name}: {reason}"))

    def lost(self, engine: EngineClient) -> None:
        self._fail(Setback(f"{engine.name} is gone", engine.member.name))

    def close(self) -> None:
        for engine in filter(None, (self._prefill, self._decode)):
            engine.backlog.pop(self._id, None)
            if engine.listeners.pop(self._id, None):
                engine.send(Abort(self._id))

    def _submit(self, engine: EngineClient, send_to: str | None = None, receive_from: str | None = None) -> None:
        job = self._job
        engine.listeners[self._id], engine.chosen_at = self, time.monotonic_ns()
        tokens = job.tokens.tobytes()
        engine.send(Submit(self._id, job.label, tokens, job.prompt_len, job.sampling, job.salt, send_to, receive_from))

    def _tick_off(self, kind: type[Token | Received]) -> None:
        self._awaited.discard(kind)
        if not self._awaited:
            self._prefill.listeners.pop(self._id, None)

    def _fail(self, setback: Setback) -> None:
        self.outcomes.put_nowait(setback)
        self.close()
