"""A request on the built-in engine: what each engine would cost it, and the router's part in its hand-off."""

import asyncio
import secrets
import time
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128

from disagg import protocol
from disagg.prompt import TOKEN_BYTES, Prompt
from disagg.router.admission import Ticket
from disagg.router.backends.engine_client import EngineClient
from disagg.router.backends.native_pool import NativePool
from disagg.router.dispatch import AttemptFailed, AttemptPreempted, RoutedRequest
from disagg.router.metrics import RouterMetrics
from disagg.router.placement import Placement, RouteOverride, RoutingMode
from kv_transfer.messages import TransferFailed


class NativeRequest(RoutedRequest[EngineClient, list[protocol.TokenOutput]]):
    """One choice, across all its attempts."""

    resumable = True  # the next attempt sends the prompt together with the tokens generated so far

    def __init__(
        self,
        request_id: str,
        ticket: Ticket,
        route: RouteOverride,
        prompt: Prompt,
        sampling: protocol.SamplingParams,
        pool: NativePool,
        metrics: RouterMetrics,
    ) -> None:
        super().__init__(request_id, ticket, route)
        self.prompt = prompt
        self.generated = array("i")
        self.sampling = sampling
        self.cached_tokens = 0  # as reported by the engine that computed the prompt
        self.pool = pool
        self._metrics = metrics

    @property
    def num_generated(self) -> int:
        return len(self.generated)

    def block_hashes(self, engine: EngineClient) -> list[int]:
        if not engine.info.prefix_caching:
            return []
        return self.prompt.short_hashes(engine.info.block_size, self.generated, engine.info.weights)

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.generated)

    def routing_mode(self) -> RoutingMode:
        # Prefill samples one token itself. If that is the last, nothing is left for decode.
        if self.sampling.max_tokens - self.num_generated == 1:
            return RoutingMode.PREFILL_ONLY
        return RoutingMode.HANDOFF

    def prefill_cost(self, engine: EngineClient) -> int:
        return engine.view.prefill_cost(self.block_hashes(engine), self.num_tokens)

    def decode_cost(self, engine: EngineClient) -> int:
        return engine.view.decode_cost(self.block_hashes(engine), self.num_tokens)

    def prefers_local_prefill(self, decode: EngineClient) -> bool:
        settings = self.pool.settings
        if not settings.local_prefill_tokens and not settings.local_prefill_backlog:
            return False
        if self.sampling.prompt_logprobs is not None:  # the whole prompt is computed, even if it is cached
            return False
        num_tokens = decode.view.uncached_tokens(self.block_hashes(decode), self.num_tokens)
        if num_tokens <= settings.local_prefill_tokens:
            return True
        if not settings.local_prefill_backlog or decode.view.prompt_attempts:  # decode takes one such prompt at a time
            return False
        prefills = self.pool.available("prefill", self.ticket.version)
        backlog = min((prefill.view.queued_tokens for prefill in prefills), default=0)
        # Decode computes a prompt at about half of prefill's rate, so a longer one would be done no sooner there.
        return backlog > settings.local_prefill_backlog and num_tokens <= backlog

    async def attempt(self, placement: Placement[EngineClient]) -> AsyncGenerator[list[protocol.TokenOutput], None]:
        """Yields all the tokens that are waiting, which is one unless the router is behind."""
        token_ids = self.prompt.data
        copied_bytes = 0
        if self.generated:
            token_ids += self.generated.tobytes()
            copied_bytes = len(token_ids)
        self.ticket.keep(copied_bytes)
        try:
            with closing(NativeAttempt(self, placement, token_ids)) as attempt:
                while True:
                    if not attempt.outputs and not attempt.failure:
                        await attempt.wait()
                    outputs = attempt.outputs
                    if attempt.failure and not outputs:
                        raise attempt.failure
                    attempt.outputs = []
                    self._record_tokens(outputs)
                    is_finished = outputs[-1].finish_reason is not None
                    yield outputs
                    if is_finished:
                        return
        finally:
            self.ticket.keep(-copied_bytes)

    def digest(self) -> bytes:
        """Without what may differ in a client's retry."""
        options = (
            self.ticket.version,
            replace(self.prompt, data=b""),
            replace(self.sampling, seed=0, max_tokens=0, grammar_seconds=0),
        )
        digest = xxh3_128(msgspec.msgpack.encode(options))
        digest.update(self.prompt.data)
        return digest.digest()

    async def canary(self, placement: Placement[EngineClient]) -> AsyncGenerator[list[protocol.TokenOutput], None]:
        prompt = replace(self.prompt, data=bytes(2 * TOKEN_BYTES))
        sampling = protocol.SamplingParams(max_tokens=2)
        canary = NativeRequest("canary", self.ticket, self.route, prompt, sampling, self.pool, self._metrics)
        with closing(canary):
            async with aclosing(canary.attempt(placement)) as batches:
                async for outputs in batches:
                    yield outputs

    def close(self) -> None:
        """Call it after the last attempt, however that ended."""
        times = self.times
        if times.last_token is None:
            return
        self._metrics.request_seconds.observe(times.last_token - times.arrived)
        if times.kv_received is not None:
            self._metrics.transfer_seconds.observe(times.stage_durations()["transfer_ms"] / 1e3)

    def _record_tokens(self, outputs: list[protocol.TokenOutput]) -> None:
        for output in outputs:
            self.generated.append(output.token)
        now = time.monotonic()
        self._metrics.observe_tokens(len(outputs), now, self.times.arrived, self.times.last_token)
        self.times.on_tokens(now)


class NativeAttempt:
    """One try at a request, on one engine or a pair. `disagg.protocol` describes the messages of a hand-off.

    It acts on the engines' messages as they are read, and queues the tokens, so a slow client never delays an engine.
    """

    def __init__(self, request: NativeRequest, placement: Placement[EngineClient], token_ids: bytes) -> None:
        self.outputs: list[protocol.TokenOutput] = []
        self.failure: AttemptFailed | AttemptPreempted | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._token_ids = token_ids
        self._request = request
        self._placement = placement
        self._id = secrets.randbits(63)
        self._has_first_token = False
        self._has_kv = False
        # A stream that resumes goes to the front of both queues. A prompt that prefill has begun before, to its own.
        self._resumes = request.num_generated > 0
        self._was_scheduled = request.times.scheduled is not None
        self._early_outputs: list[protocol.TokenOutput] = []  # decode's, if they overtake prefill's token

        if placement.is_handoff:
            self._submit(placement.prefill, send_to=placement.decode.peer)
            placement.decode.attempts[self._id] = self  # it gets the request once prefill has scheduled it
        else:
            self._submit(placement.prefill)
        placement.prefill.view.prompt_attempts.add(self._id)
        # Hashing takes time, so the estimates are updated once the engines have their work.
        for engine in placement.endpoints:
            engine.view.add_attempt(self._id, request.block_hashes(engine), request.num_tokens)

    def wait(self) -> asyncio.Future[None]:
        """Is done at the next output or failure."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def on_update(self, engine: EngineClient, update: protocol.RequestUpdate) -> None:
        request = self._request
        match update:
            case protocol.TokenOutput():
                self._on_token(engine, update)
            case protocol.Scheduled():
                if self._placement.is_handoff:
                    self._submit(self._placement.decode, receive_from=engine.info.key)
                if request.num_generated == 0:
                    request.cached_tokens = update.cached_tokens
                if request.times.scheduled is None:
                    request.times.scheduled = time.monotonic()
            case protocol.BlocksReserved():
                engine.view.on_prompt_done(self._id)
            case protocol.ReservationRevoked():
                self._fail(AttemptPreempted())
            case protocol.KVReceived():
                if request.times.kv_received is None:
                    request.times.kv_received = time.monotonic()
                self._has_kv = True
                self._release_prefill_if_done()
            case TransferFailed():
                request.failed_transfers.update(endpoint.key for endpoint in self._placement.endpoints)
                self._fail(AttemptFailed(f"the KV transfer failed on {engine.name}: {update.reason}"))

    def on_engine_lost(self, engine: EngineClient) -> None:
        if engine.instance.state == "draining":  # it was stopped on purpose, so the request is not to blame
            self._fail(AttemptPreempted())
            return
        self._fail(AttemptFailed(f"{engine.name} is gone", crashed=engine.instance))

    def close(self) -> None:
        """Aborts whatever the engines still have of this attempt. It may be called more than once."""
        for engine in self._placement.endpoints:
            engine.abort(self._id)

    def _submit(
        self, engine: EngineClient, send_to: protocol.Peer | None = None, receive_from: str | None = None
    ) -> None:
        request = self._request
        message = protocol.AddRequest(
            self._id,
            request.request_id,
            replace(request.prompt, data=self._token_ids, weights=engine.info.weights),
            len(request.prompt),
            request.sampling,
            send_to=send_to,
            receive_from=receive_from,
            tenant=request.ticket.tenant.name,
            is_retry=self._resumes or (self._was_scheduled and not receive_from),
        )
        engine.submit(message, self)

    def _on_token(self, engine: EngineClient, output: protocol.TokenOutput) -> None:
        if not self._has_first_token and engine is not self._placement.prefill:
            self._early_outputs.append(output)
            return
        if not self.outputs:
            self._wake()
        self.outputs.append(output)
        if output.finish_reason:
            self.close()
        elif not self._has_first_token:
            self._has_first_token = True
            engine.view.on_prompt_done(self._id)
            self._release_prefill_if_done()
            for early in self._early_outputs:
                self._on_token(self._placement.decode, early)

    def _release_prefill_if_done(self) -> None:
        """From then on, the attempt survives the loss of prefill."""
        if self._has_first_token and self._has_kv:
            self._placement.prefill.attempts.pop(self._id, None)

    def _fail(self, failure: AttemptFailed | AttemptPreempted) -> None:
        self.failure = failure
        self._wake()
        self.close()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
