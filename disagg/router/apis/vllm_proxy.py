"""The OpenAI API on vLLM. Bodies pass through, and vLLM validates their options.

A hand-off's KV can be read only once. So a request for several choices is split into one request for each, and their
responses are merged into the one that a single server would have sent.
"""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing, suppress
from typing import Any

import msgspec

from disagg.router import limits
from disagg.router.apis.chat_reply import CHAT_REPLY, read_updates
from disagg.router.apis.events import ChatUpdates
from disagg.router.apis.merge import merge_streams
from disagg.router.apis.structured.syntax import NO_PARSER
from disagg.router.apis.text.vllm_chats import VllmChatGuard
from disagg.router.backends.vllm import VllmPool, VllmRequest
from disagg.router.body import count_choices
from disagg.router.dispatch import Dispatcher, bind_version, parse_route_header
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.http import ApiRequest, Payloads, whole_payload
from disagg.router.metrics import FINISH_REASONS, RequestSummary, RouterMetrics
from disagg.router.placement import RouteOverride, RoutingMode
from disagg.router.response import response_pieces
from disagg.router.tenants import Tenant

NO_HANDOFF_OPTIONS = (
    "prompt_logprobs",  # decode has no logits for a prompt whose KV it has received
    "prompt_logprob_token_ids",  # likewise
    "prompt_embeds",  # may hold several prompts
    "truncate_prompt_tokens",  # may depend on max_tokens, which differs between prefill and decode
)
MAX_SUMMARIZED_BYTES = 8 << 20  # parsing a larger response would stall the streams
# These leave the values encoded, as a choice's logprobs can be megabytes long.
FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
CHOICES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])


class VllmProxy:
    def __init__(self, pool: VllmPool, metrics: RouterMetrics) -> None:
        self._pool = pool
        self._metrics = metrics
        self._dispatcher = Dispatcher(pool, metrics)
        self.guards: dict[int, VllmChatGuard] = {}  # by version; all apply, as the version is chosen later

    async def forward_get(self, request: ApiRequest) -> bytes:
        return await self._forward(request, None)

    async def forward_post(self, request: ApiRequest) -> bytes:
        await self._protect(request)
        return await self._forward(request, _encode_fields(request.body))

    async def generate(self, request: ApiRequest) -> Payloads:
        """Serves both completions and chat completions."""
        body = request.body
        if request.path == "/v1/completions":  # vLLM ignores the field there, but we would take the body for a chat
            body.pop("messages", None)
        _check_options(body)
        _apply_tenant(body, request.tenant)
        num_prompts = _num_prompts(body)
        n = _num_samples(body) or 1
        num_choices = count_choices(body)
        route = parse_route_header(request.headers, self._pool.instances, request.tenant)
        mode = RoutingMode.ANY_INSTANCE if route.alone or self._pool.colocated else _routing_mode(body, num_prompts)

        async def dispatch(request_id: str, part: Json, num_choices: int) -> Payloads:
            with closing(VllmRequest(request, route, self._pool, request.path, part, mode, num_choices)) as routed:
                routed.request_id = request_id
                routed.trace_headers = request.trace_headers
                request.summary.timelines.append(routed.times)
                async with aclosing(self._dispatcher.dispatch(routed)) as payloads:
                    async for ready in payloads:
                        yield ready

        await self._protect(request)
        # A choice's task can start after the request has ended. If it bound the version, nothing would release that.
        await bind_version(self._pool, request)
        await yield_if_busy()
        if mode is not RoutingMode.HANDOFF or num_choices == 1:
            payloads = dispatch(request.request_id, _encode_fields(body), num_choices)
        else:
            parts = _split_choices(body)
            responses = [dispatch(f"{request.request_id}.{index}", part, 1) for index, part in enumerate(parts)]
            payloads = _merge_responses(request, responses, n)
        return self._observe(request, payloads)

    async def chat_updates(self, request: ApiRequest) -> ChatUpdates:
        if request.stream:
            request.body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        if self._pool.settings.reasoning_parser in (None, NO_PARSER):  # vLLM would refuse the request
            request.body.pop("thinking_token_budget", None)
        return read_updates(request, await self.generate(request))

    async def _protect(self, request: ApiRequest) -> None:
        _drop_own_tool_fields(request.body)
        for guard in self.guards.values():
            await guard.protect(request)

    async def _forward(self, request: ApiRequest, body: Json | None) -> bytes:
        forwarded = VllmRequest(request, RouteOverride(), self._pool, request.path, body, RoutingMode.ANY_INSTANCE)
        return await whole_payload(self._dispatcher.dispatch(forwarded))

    async def _observe(self, request: ApiRequest, payloads: Payloads) -> Payloads:
        last_chunk_time = None
        try:
            async with aclosing(payloads):
                async for ready in payloads:
                    if request.stream:
                        now = time.monotonic()
                        self._metrics.observe_tokens(len(ready), now, request.arrival_time, last_chunk_time)
                        if last_chunk_time is None:
                            request.summary.first_token_seconds = now - request.arrival_time
                        last_chunk_time = now
                        for chunk in ready:
                            _summarize(chunk, request.summary)
                    else:
                        ready = [b"".join(ready)]
                        if len(ready[0]) <= MAX_SUMMARIZED_BYTES:
                            _summarize(ready[0], request.summary)
                    yield [_with_fingerprint(payload, request.summary.fingerprint) for payload in ready]
        except ApiError:
            if last_chunk_time is not None:  # a stream that ends in an error event still counts as answered
                self._metrics.request_seconds.observe(time.monotonic() - request.arrival_time)
            raise
        self._metrics.request_seconds.observe(time.monotonic() - request.arrival_time)


def _with_fingerprint(payload: bytes, fingerprint: str | None) -> bytes:
    """vLLM's own `system_fingerprint` does not change with the weights."""
    return msgspec.json.encode(FIELDS.decode(payload) | {"system_fingerprint": fingerprint})


def _summarize(payload: bytes, summary: RequestSummary) -> None:
    """Copies finish reasons and usage into the summary. A stream has usage only if the client asked for it."""
    with suppress(msgspec.DecodeError):
        reply = CHAT_REPLY.decode(payload)  # a completion has these fields too
        reasons = [choice.finish_reason for choice in reply.choices if choice.finish_reason]
        if reasons:
            known = [reason if reason in FINISH_REASONS else "other" for reason in reasons]
            summary.finish_reasons = [*summary.finish_reasons, *known]
        if reply.usage:
            summary.prompt_tokens = reply.usage.prompt_tokens
            summary.output_tokens = reply.usage.completion_tokens
            if reply.usage.prompt_tokens_details:
                summary.cached_tokens = reply.usage.cached_tokens


def _encode_fields(body: Json) -> Json:
    """Encodes each value once, for all choices and attempts. JSON also takes less memory than parsed objects."""
    if len(body) > limits.MAX_VLLM_FIELDS:
        raise ApiError(400, f"The body has {len(body)} fields; the limit is {limits.MAX_VLLM_FIELDS}.")
    if any(len(name) > limits.MAX_VLLM_FIELD_NAME_LENGTH for name in body):
        raise ApiError(400, f"A field's name is longer than {limits.MAX_VLLM_FIELD_NAME_LENGTH} characters.")
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in body.items()}


def _check_options(body: Json) -> None:
    """Checks only the options that affect the router. vLLM validates the rest."""
    if not isinstance(body.get("stream"), bool | None):  # vLLM would read "false" as false, and we as true
        raise ApiError(400, "stream must be true or false.", "stream")
    if body.get("n") is not None and type(body["n"]) is not int:  # vLLM would run "100" or 100.0 in one queue slot
        raise ApiError(400, "n must be an integer.", "n")
    extra_args = body.get("vllm_xargs")  # vLLM merges these with a transfer's parameters
    for name in ("kv_transfer_params", "ec_transfer_params"):
        in_extra_args = isinstance(extra_args, dict) and name in extra_args
        if body.get(name) is not None or in_extra_args:
            raise ApiError(400, f"{name} is refused: the router directs transfers.", name)


def _drop_own_tool_fields(body: Json) -> None:
    """The translated APIs set these for the built-in engine. vLLM would print them in the prompt's list of tools."""
    tools = body.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            tool.pop("in_messages", None)
            tool["function"].pop("input_grammar", None)


def _apply_tenant(body: Json, tenant: Tenant) -> None:
    priority = body.get("priority") or 0
    if type(priority) is not int or priority < 0:  # vLLM would read "-1" as a number too
        tenant.require_operator("set a priority below 0", "priority")
    if tenant.name:
        salt = body.get("cache_salt") or ""
        if not isinstance(salt, str):
            raise ApiError(400, "cache_salt must be a string.", "cache_salt")
        body["cache_salt"] = tenant.cache_salt(salt)


def _num_prompts(body: Json) -> int | None:
    """None if the list of prompts is malformed."""
    prompt = body.get("prompt")
    if "messages" in body or not isinstance(prompt, list):
        return 1
    item_types = set(map(type, prompt))
    if item_types == {int}:  # the token ids of one prompt
        return 1
    if item_types in ({str}, {list}):
        return len(prompt)
    return None


def _num_samples(body: Json) -> int | None:
    """The body's `n`, or None if that is malformed."""
    n = body.get("n")
    if n is None:
        return 1
    return n if type(n) is int and n > 0 else None


def _routing_mode(body: Json, num_prompts: int | None) -> RoutingMode:
    max_tokens = body.get("max_tokens")
    if "messages" in body and body.get("max_completion_tokens") is not None:
        max_tokens = body["max_completion_tokens"]
    if max_tokens in (0, 1):  # nothing would be left for decode
        return RoutingMode.PREFILL_ONLY

    # A body that vLLM will refuse goes to one server whole, so that the client gets vLLM's own message.
    n = _num_samples(body)
    if n is None or num_prompts is None:
        return RoutingMode.DECODE_ONLY
    if n > 1 and body.get("temperature") == 0:
        return RoutingMode.DECODE_ONLY

    if body.get("echo") or body.get("use_beam_search"):
        return RoutingMode.DECODE_ONLY
    if any(body.get(name) is not None for name in NO_HANDOFF_OPTIONS):
        return RoutingMode.DECODE_ONLY
    return RoutingMode.HANDOFF


def _split_choices(body: Json) -> list[Json]:
    """One body for each choice, in the order of their indices."""
    prompt = body.get("prompt")
    if "messages" not in body and isinstance(prompt, list) and not isinstance(prompt[0], int):
        shared = _encode_fields(body | {"prompt": None})
        prompt_bodies = [shared | _encode_fields({"prompt": each}) for each in prompt]
    else:
        prompt_bodies = [_encode_fields(body)]

    seed = body.get("seed")
    bodies = []
    for prompt_body in prompt_bodies:
        for sample_index in range(_num_samples(body) or 1):
            choice_body = prompt_body | {"n": 1}
            if type(seed) is int and seed != -1:
                choice_body["seed"] = seed + sample_index  # as vLLM seeds a request's samples itself
            bodies.append(choice_body)
    return bodies


async def _merge_responses(request: ApiRequest, responses: list[Payloads], n: int) -> Payloads:
    """Forwards a stream's chunks as they arrive. Collects whole choices and usage into one payload at the end."""
    header: Json = {}
    choices: dict[int, list[bytes]] = {}  # by index
    usage: Json = {}
    last_gathered: Json = {}

    streams = [_with_index(index, response, request.stream) for index, response in enumerate(responses)]
    async with aclosing(merge_streams(streams)) as parts:
        async for index, payloads in parts:
            chunks = []
            for payload in payloads:
                part: Json = FIELDS.decode(payload)
                if not header:
                    id_prefix = msgspec.json.decode(part["id"]).partition("-")[0]
                    header = {"id": f"{id_prefix}-{request.response_id}", "created": part["created"].copy()}
                part_choices = [choice | {"index": index} for choice in CHOICES.decode(part["choices"])]
                if request.stream and part_choices:
                    chunks.append(msgspec.json.encode(part | header | {"choices": part_choices}))
                    continue

                part_usage = msgspec.json.decode(part["usage"])
                if index % n > 0:  # a prompt counts once, however many choices it has
                    part_usage = {name: value for name, value in part_usage.items() if not name.startswith("prompt")}
                usage = _add_usage(usage, part_usage)
                choices[index] = [msgspec.json.encode(choice) for choice in part_choices]
                last_gathered = part
            if chunks:
                yield chunks

    if last_gathered:
        last_gathered.pop("metrics", None)  # they describe only one choice
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        in_order = [choice for index in sorted(choices) for choice in choices[index]]
        yield [b"".join(response_pieces(last_gathered | header | {"usage": usage}, in_order))]


async def _with_index(index: int, response: Payloads, stream: bool) -> AsyncGenerator[tuple[int, list[bytes]], None]:
    async with aclosing(response):
        async for ready in response:
            yield index, ready if stream else [b"".join(ready)]


def _add_usage(left: Any, right: Any) -> Any:
    """Adds two counts, or two nested dicts of counts. Either may be None."""
    if left is None:
        return right
    if right is None:
        return left
    if isinstance(left, dict):
        return {name: _add_usage(left.get(name), right.get(name)) for name in left | right}
    return left + right
