"""A request on the built-in engine: its cost on each engine, and the router's part in the hand-off."""

import asyncio
import dataclasses
import secrets
import time
from array import array
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import closing
from functools import partial

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128

from disagg import protocol
from disagg.prompt import TOKEN_BYTES, Prompt
from disagg.router.backends.engine_client import EngineClient
from disagg.router.backends.native_costs import NativeCosts
from disagg.router.backends.native_pool import NativePool
from disagg.router.context import RequestContext
from disagg.router.dispatch import AttemptFailed, AttemptPreempted, RoutedRequest
from disagg.router.metrics import RouterMetrics
from disagg.router.placement import Placement, RouteOverride, RoutingMode
from disagg.router.status import InstanceState
from kv_transfer.messages import TransferFailed

PIXEL_PIECE_BYTES = 1 << 20  # copying more at once would delay tokens, both here and in the engine

# Estimates of router memory
OUTPUT_TOKEN_BYTES = 8  # a generated token's id and text
LOGPROB_BYTES = 64  # one logprob as JSON
PROMPT_LOGPROB_BYTES = 120  # one logprob as Python objects; a prompt's arrive all at once
LOGIT_BIAS_BYTES = 192  # one entry, in the request's options and in its sampling parameters
TOKEN_ID_BYTES = 48  # likewise


def _sampling_bytes(sampling: protocol.SamplingParams) -> int:
    num_token_ids = len(sampling.allowed_token_ids) + sum(map(len, sampling.bad_words))
    return len(sampling.grammar or "") + LOGIT_BIAS_BYTES * len(sampling.logit_bias) + TOKEN_ID_BYTES * num_token_ids


class NativeRequest(RoutedRequest[EngineClient, list[protocol.TokenOutput]]):
    """One choice, across all its attempts."""

    resumable = True  # the next attempt sends the prompt together with the tokens generated so far

    def __init__(
        self,
        context: RequestContext,
        route: RouteOverride,
        prompt: Prompt,
        sampling: protocol.SamplingParams,
        pool: NativePool,
        metrics: RouterMetrics,
    ) -> None:
        super().__init__(context, route)
        self.prompt = prompt
        self.pixels: Callable[[int], Awaitable[bytes]] | None = None  # decodes one of the prompt's images
        self.generated = array("i")
        self.sampling = sampling
        self.cached_tokens = 0  # as reported by the engine that computed the prompt
        self.pool = pool
        self._block_hashes: dict[tuple[int, str, int], list[int]] = {}  # kept until it is placed
        self._recent_tokens = 0  # that its conversation had in the cache shortly before it arrived
        self._metrics = metrics
        context.ticket.input.set(id(prompt), prompt.num_bytes)
        context.ticket.input.set(("sampling", context.request_id), _sampling_bytes(sampling))

    @property
    def num_generated(self) -> int:
        return len(self.generated)

    def block_hashes(self, engine: protocol.EngineInfo, block_size: int) -> list[int]:
        needs_every_logit = self.sampling.prompt_logprobs is not None and not self.generated
        if needs_every_logit or not engine.prefix_caching:
            return []
        key = block_size, engine.weights, self.num_generated
        if key not in self._block_hashes:
            self._block_hashes[key] = self.prompt.short_hashes(block_size, self.generated, engine.weights)
        return self._block_hashes[key]

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.generated)

    def routing_mode(self) -> RoutingMode:
        # Prefill samples one token itself. If only one is wanted, decode is not needed.
        if self.sampling.max_tokens - self.num_generated == 1:
            return RoutingMode.PREFILL_ONLY
        return RoutingMode.HANDOFF

    def costs(self) -> NativeCosts:
        """After a failed transfer or a crash, a request is only handed off: it neither fetches nor mixes the roles."""
        route = self.route
        has_failed = bool(self.failed_transfers or self.suspect)
        sources = []
        if not has_failed and (route.source or route == RouteOverride()):
            sources = [
                each
                for each in self.pool.sources(self.context.version)
                if not route.source or each.matches(route.source)
            ]
        return NativeCosts(
            self.pool,
            self.context.version,
            self.num_tokens,
            self.block_hashes,
            sources,
            must_fetch=bool(route.source),
            keeps_roles=has_failed,
        )

    async def wait_for_capacity(self) -> None:
        """See thrashing.py. A request with a route or a raised priority never waits."""
        engines = partial(self.pool.available, None, self.context.version)

        def is_any_idle() -> bool:
            return any(each.view.is_idle for each in engines() if each.instance.role != "prefill")

        if self.route != RouteOverride() or self.sampling.priority < 0 or is_any_idle():
            return
        gate = self.pool.recompute_gate
        infos = {each.info.block_size: each.info for each in engines()}
        recent = (gate.recent_tokens(self.block_hashes(info, size)) for size, info in infos.items())
        num_tokens = self._recent_tokens = max([self._recent_tokens, *recent])
        if num_tokens and self.costs().recompute_seconds(num_tokens):
            await gate.wait(self.context.tenant.name, lambda: self.costs().recompute_seconds(num_tokens), is_any_idle)

    async def attempt(self, placement: Placement[EngineClient]) -> AsyncGenerator[list[protocol.TokenOutput], None]:
        """Yields batches of tokens. A batch has more than one token if the router is falling behind."""
        token_ids = self.prompt.data
        if self.generated:
            token_ids += self.generated.tobytes()
            self.context.ticket.input.set(self, len(token_ids))
        with closing(NativeAttempt(self, placement, token_ids)) as attempt:
            self._block_hashes.clear()
            while True:
                if not attempt.outputs and not attempt.failure:
                    await attempt.wait()
                outputs = attempt.outputs
                if attempt.failure and not outputs:
                    raise attempt.failure
                attempt.outputs = []
                self._record_tokens(outputs)
                is_finished = outputs[-1].finish_reason is not None
                if is_finished:
                    self._record_turn(placement.decode.info)
                yield outputs
                if is_finished:
                    return

    def digest(self) -> bytes:
        """Leaves out the options that may differ when a client retries."""
        options = (
            self.context.version,
            replace(self.prompt, data=b""),
            replace(self.sampling, seed=0, max_tokens=0, grammar_seconds=0),
        )
        digest = xxh3_128(msgspec.msgpack.encode(options))
        digest.update(self.prompt.data)
        return digest.digest()

    def canary(self, placement: Placement[EngineClient]) -> AsyncGenerator[list[protocol.TokenOutput], None]:
        prompt = replace(self.prompt, data=bytes(2 * TOKEN_BYTES), images=(), adapter="")
        sampling = protocol.SamplingParams(max_tokens=2)
        context = dataclasses.replace(self.context, request_id="canary")
        return NativeRequest(context, self.route, prompt, sampling, self.pool, self._metrics).attempt(placement)

    def close(self) -> None:
        """Call it after the last attempt, however that ended."""
        self.context.ticket.finish_choices(1)
        times = self.times
        if times.last_token is None:
            return
        self._metrics.request_seconds.observe(times.last_token - times.arrived)
        if times.kv_received is not None:
            self._metrics.transfer_seconds.observe(times.stage_durations()["transfer_ms"] / 1e3)

    def _record_turn(self, engine: protocol.EngineInfo) -> None:
        num_blocks = len(self.prompt) * 7 // 8 // engine.block_size  # the next turn may rewrite the end
        if engine.prefix_caching and num_blocks > 0:
            block_hash = self.prompt.short_hashes(engine.block_size, array("i"), engine.weights)[num_blocks - 1]
            self.pool.recompute_gate.on_turn_finished(block_hash, num_blocks * engine.block_size)

    def _record_tokens(self, outputs: list[protocol.TokenOutput]) -> None:
        for output in outputs:
            self.generated.append(output.token)
        now = time.monotonic()
        self._metrics.observe_tokens(len(outputs), now, self.times.arrived, self.times.last_token)
        self.times.on_tokens(now)
        if not self.context.stream or self.sampling.prompt_logprobs is not None:
            self.context.ticket.output.set(self, self._buffered_bytes(outputs[0]))

    def _buffered_bytes(self, latest: protocol.TokenOutput) -> int:
        """How much of the choice's output the API holds. A stream holds only the batch that it is formatting."""
        num_prompt_logprobs = 0 if self.sampling.prompt_logprobs is None else 1 + self.sampling.prompt_logprobs
        prompt_bytes = len(self.prompt) * num_prompt_logprobs * PROMPT_LOGPROB_BYTES
        if self.context.stream:
            return prompt_bytes if latest.prompt_logprobs else 0
        num_logprobs = 0 if self.sampling.logprobs is None else 1 + self.sampling.logprobs
        return prompt_bytes + self.num_generated * (OUTPUT_TOKEN_BYTES + num_logprobs * LOGPROB_BYTES)


class NativeAttempt:
    """One attempt to run a request, on one engine or a pair. `disagg.protocol` describes the messages of a hand-off.

    It acts on the engines' messages as they are read, and queues the tokens, so a slow client never delays an engine.
    """

    def __init__(self, request: NativeRequest, placement: Placement[EngineClient], token_ids: bytes) -> None:
        self.outputs: list[protocol.TokenOutput] = []
        self.failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._token_ids = token_ids
        self._request = request
        self._placement = placement
        self._id = secrets.randbits(63)
        self._has_first_token = False
        self._has_kv = False
        # A resumed stream goes to the front of both engines' queues. An interrupted prefill, only of prefill's.
        self._resumes = request.num_generated > 0
        self._was_scheduled = request.times.scheduled is not None
        self._early_outputs: list[protocol.TokenOutput] = []  # decode's tokens that arrived before prefill's
        self._pixel_sender: asyncio.Task[None] | None = None
        self._wanted_pixels: list[tuple[EngineClient, int]] = []

        if placement.source:
            request.pool.open_link(placement.source, placement.prefill)
        if placement.is_handoff:
            self._submit(placement.prefill, send_to=placement.decode.peer)
            placement.decode.attempts[self._id] = self  # it gets the request once prefill has scheduled it
        else:
            self._submit(placement.prefill)
        # Hashing takes time, so update the load estimates only after the request has been sent.
        for engine in placement.endpoints:
            decodes = engine is placement.decode and request.routing_mode() is RoutingMode.HANDOFF
            engine.view.add_attempt(
                self._id, request.block_hashes, request.num_tokens, engine is placement.prefill, decodes
            )
        if placement.source:
            fetched = placement.source.view.find_prefix(request.block_hashes, request.num_tokens, include_coming=False)
            placement.prefill.view.expect_prefix(self._id, fetched.num_tokens)

    def wait(self) -> asyncio.Future[None]:
        """Returns a future that completes at the next output or failure."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def on_update(self, engine: EngineClient, update: protocol.RequestUpdate) -> None:
        request = self._request
        match update:
            case protocol.TokenOutput():
                self._on_token(engine, update)
            case protocol.PromptProgress():
                engine.view.on_prompt_progress(self._id, update.num_computed_tokens)
            case protocol.Scheduled():
                engine.view.on_scheduled(self._id, update.cached_tokens)
                if self._placement.is_handoff:
                    self._submit(self._placement.decode, receive_from=engine.info.key)
                if request.num_generated == 0:
                    request.cached_tokens = update.cached_tokens
                if request.times.scheduled is None:
                    request.times.scheduled = time.monotonic()
            case protocol.PixelsWanted():
                self._wanted_pixels.append((engine, update.image))
                if not self._pixel_sender or self._pixel_sender.done():
                    self._pixel_sender = asyncio.create_task(self._send_pixels())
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
        if engine.instance.state == InstanceState.DRAINING:  # it was stopped on purpose, so the request is not to blame
            self._fail(AttemptPreempted())
            return
        self._fail(AttemptFailed(f"{engine.name} is gone", crashed=engine.instance))

    def close(self) -> None:
        """Aborts the attempt on its engines. It is idempotent."""
        for engine in self._placement.endpoints:
            engine.abort(self._id)
        if self._pixel_sender:
            self._pixel_sender.cancel()

    async def _send_pixels(self) -> None:
        """Sends one image at a time, so that a request with many cannot take all the decoding threads."""
        assert self._request.pixels
        while self._wanted_pixels:
            engine, image = self._wanted_pixels.pop(0)
            try:
                data = await self._request.pixels(image)
            except Exception as error:  # a damaged file is an ApiError
                self._fail(error)
                return
            for offset in range(0, len(data), PIXEL_PIECE_BYTES):
                await engine.send_pixels(
                    protocol.Pixels(self._id, image, offset, data[offset : offset + PIXEL_PIECE_BYTES])
                )
                await asyncio.sleep(0)

    def _submit(
        self, engine: EngineClient, send_to: protocol.Peer | None = None, receive_from: str | None = None
    ) -> None:
        request, source = self._request, self._placement.source
        is_placed_by_cost = not (request.route.alone or request.pool.settings.has_local_prefill_rules)
        message = protocol.AddRequest(
            self._id,
            request.request_id,
            replace(request.prompt, data=self._token_ids, weights=engine.info.weights),
            len(request.prompt),
            request.sampling,
            send_to=send_to,
            receive_from=receive_from,
            fetch_from=source.info.key if source and not receive_from else None,
            tenant=request.context.tenant.name,
            is_retry=self._resumes or (self._was_scheduled and not receive_from),
            keeps_itl_target=engine.instance.role == "decode" and is_placed_by_cost,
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
        """Once decode has the KV and the first token has arrived, a crash of prefill no longer affects the attempt."""
        if self._has_first_token and self._has_kv:
            self._placement.prefill.attempts.pop(self._id, None)

    def _fail(self, failure: Exception) -> None:
        self.failure = failure
        self._wake()
        self.close()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
