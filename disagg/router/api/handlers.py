"""The routes of the OpenAI API."""

import asyncio
import time
from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

import msgspec
from aiohttp import web

from disagg.router import pins
from disagg.router.api.choice import Choice, Piece
from disagg.router.api.replies import ChatReply, CompletionReply, Json, usage
from disagg.router.api.requests import Body, Chat, Completion, Conversation, Detokenize, Generation, Tokenize
from disagg.router.api.sampling import answer_length, sampling_for
from disagg.router.api.text import Text
from disagg.router.errors import ApiError
from disagg.router.events import DONE, event, open_stream
from disagg.router.gate import ID, Gate, read_body
from disagg.router.native.dispatcher import Dispatcher
from disagg.router.native.fleet import Fleet
from disagg.router.native.job import Job
from disagg.router.streams import merge
from disagg.settings import RouterSettings

B = TypeVar("B", bound=Body)
MOST_PROMPT_LOGPROBS = 2_000_000
QUICK_LOGPROBS = 256  # tokens; replies with more are written on another thread, so that streams keep flowing


class Handlers:
    def __init__(self, settings: RouterSettings, gate: Gate, text: Text, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._settings, self._gate, self._text, self._fleet, self._dispatcher = settings, gate, text, fleet, dispatcher
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._chat),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._models),
        ]

    @property
    def _context(self) -> int:
        """A GPU's pool can turn out smaller than was planned, and a sequence must fit in every one."""
        pools = (engine.hello.total_blocks * engine.hello.block_size for engine in self._fleet.engines.values())
        return min([self._settings.max_model_len, *pools])

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body, text = self._parse(Completion, await read_body(request)), self._text
        with self._gate.admit(len(body.prompt) * body.n):
            choices: list[Choice] = []
            for prompt in body.prompt:
                if choices:
                    await asyncio.sleep(0)  # other streams flow between the prompts of a long list
                special = body.add_special_tokens
                tokens = await text.encode(prompt, special, self._context) if isinstance(prompt, str) else prompt
                text.check(tokens, "prompt")
                echo = (prompt if isinstance(prompt, str) else text.decode(tokens)) if body.echo else None
                choices += self._choices(request, body, tokens, len(choices), echo)
            if body.echo and body.logprobs is not None:
                _check_prompt_logprobs(sum(choice.job.prompt_len for choice in choices) * (body.logprobs + 1))
            return await self._answer(request, body, choices, CompletionReply)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = self._parse(Chat, await read_body(request))
        with self._gate.admit(body.n):
            tokens = await self._text.encode_chat(body, self._context)
            self._text.check(tokens, "messages")
            return await self._answer(request, body, self._choices(request, body, tokens, 0, None), ChatReply)

    async def _tokenize(self, request: web.Request) -> web.Response:
        given = await read_body(request)
        if "messages" in given:
            tokens = await self._text.encode_chat(self._parse(Conversation, given), self._context)
        else:
            body = self._parse(Tokenize, given)
            tokens = await self._text.encode(body.prompt, body.add_special_tokens, self._context)
        return _json({"count": len(tokens), "max_model_len": self._context, "tokens": tokens})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = self._parse(Detokenize, await read_body(request))
        self._text.check(body.tokens, "tokens")
        return _json({"prompt": self._text.decode(body.tokens)})

    async def _models(self, request: web.Request) -> web.Response:
        self._check_model(name := request.match_info.get("name"))
        model = {"id": self._settings.served_model_name, "object": "model", "created": self._created}
        model |= {"owned_by": "disagg", "max_model_len": self._context}
        return _json(model if name else {"object": "list", "data": [model]})

    def _parse(self, kind: type[B], given: Json) -> B:
        body = kind.parse(given)
        self._check_model(body.model)
        return body

    def _check_model(self, name: str | None) -> None:
        if name and name != (served := self._settings.served_model_name):
            raise ApiError(
                404, f"There is no model {name!r} here; this server has {served!r}.", "model", "model_not_found"
            )

    def _choices(
        self, request: web.Request, body: Completion | Chat, tokens: list[int], first: int, echo: str | None
    ) -> list[Choice]:
        length = answer_length(body, self._text, len(tokens), self._context)
        pinned = pins.read_pins(request.headers.get(pins.HEADER), self._fleet.members)
        samplings = [sampling_for(body, self._text, max(length, 1), choice) for choice in range(body.n)]
        jobs = [Job(ID.get(), array("i", tokens), len(tokens), each, body.cache_salt, pinned) for each in samplings]
        return [Choice(index, job, echo, silent=not length) for index, job in enumerate(jobs, first)]

    async def _answer(
        self, request: web.Request, body: Generation, choices: list[Choice], kind: type[CompletionReply]
    ) -> web.StreamResponse:
        reply = kind(ID.get(), self._settings.served_model_name, body, self._text)

        def footer() -> Json:
            counted = not body.stream or (body.stream_options and body.stream_options.include_usage)
            timed = {"timings": choices[0].job.timings()} if "X-Disagg-Timings" in request.headers else {}
            return ({"usage": usage(choices, body.n)} if counted else {}) | timed

        streams = [choice.pieces(self._dispatcher.generate, self._text, body) for choice in choices]
        async with aclosing(merge(streams)) as pieces:
            if body.stream:
                return await _stream(request, body, reply, pieces, footer)
            wholes = [Piece(choice.index) for choice in choices]
            async for piece in pieces:
                wholes[piece.index].extend(piece)
        return _json(await _written(reply, wholes) | footer())


async def _stream(
    request: web.Request,
    body: Generation,
    reply: CompletionReply,
    pieces: AsyncGenerator[Piece, None],
    footer: Callable[[], Json],
) -> web.StreamResponse:
    piece: Piece | None = await anext(pieces)
    response = await open_stream(request)
    try:
        while piece:
            if piece.text or piece.scored or piece.finish_reason or body.return_token_ids:
                await response.write(event(await _written(reply, [piece])))
            piece = await anext(pieces, None)
        ending = event(reply.of([]) | extra) if (extra := footer()) else b""
    except ApiError as error:
        ending = event(error.body())
    await response.write_eof(ending + DONE)
    return response


async def _written(reply: CompletionReply, pieces: list[Piece]) -> Json:
    quick = sum(len(piece.scored) for piece in pieces) <= QUICK_LOGPROBS
    return reply.of(pieces) if quick else await asyncio.to_thread(reply.of, pieces)


def _check_prompt_logprobs(count: int) -> None:
    if count > MOST_PROMPT_LOGPROBS:
        message = f"That is {count} prompt logprobs; the limit is {MOST_PROMPT_LOGPROBS}. Send fewer prompts at once."
        raise ApiError(400, message, "logprobs")


def _json(payload: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), content_type="application/json")
