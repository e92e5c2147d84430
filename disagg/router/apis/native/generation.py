"""The path that completions and chat completions share: from tokenized prompts to the payloads of the response."""

from collections.abc import Sequence
from contextlib import aclosing
from itertools import chain

import msgspec
from msgspec.structs import replace

from disagg.prompt import Prompt
from disagg.router import limits
from disagg.router.apis.events import ChatUpdate, ChatUpdates, Delta, Usage
from disagg.router.apis.images.request_images import RequestImages
from disagg.router.apis.merge import merge_streams
from disagg.router.apis.native.choice import AnswerRules, Choice
from disagg.router.apis.native.formatting import (
    ChoiceOutput,
    OutputsAsTheyAre,
    ResponseFormatter,
    count_usage,
)
from disagg.router.apis.native.serving import GenerationRequest, ServedModel
from disagg.router.apis.structured.grammars import Constraint
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.backends.native import NativeRequest
from disagg.router.dispatch import RequestAborted, parse_route_header
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.http import ApiRequest, Payloads
from disagg.router.response import response_pieces

TIMINGS_HEADER = "X-Disagg-Timings"


class Generation:
    """All the choices of one request."""

    def __init__(
        self, model: ServedModel, request: ApiRequest, body: GenerationRequest, formatter: ResponseFormatter
    ) -> None:
        self.model = model
        self.body = body
        self.formatter = formatter
        self.num_prompt_tokens = 0  # each prompt counts once, however many choices it has
        self._request = request
        if body.model in model.adapters:
            request.use_adapter(body.model, model.adapters[body.model])
        self._route = parse_route_header(request.headers, model.pool.instances, request.tenant)
        if body.priority < 0:
            request.tenant.require_operator("set a priority below 0", "priority")
        self.cache_salt = request.tenant.cache_salt(body.cache_salt)
        logprobs_mode = body.logprobs_mode or model.settings.logprobs_mode
        self._sampling = replace(body.to_sampling_params(model.tokenizer), logprobs_mode=logprobs_mode)
        self._choices: list[Choice] = []
        self.rules = AnswerRules()
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed.", "prompt_logprobs")

    async def constrain(self, constraint: Constraint, output_format: OutputFormat | None = None) -> None:
        """Call it before adding prompts. With an output format, each choice's text is parsed."""
        self.rules.output_format = output_format
        if constraint.answer or constraint.functions:
            await yield_if_busy()
            compiler, tenant = self.model.tokenizer.grammars, self._request.tenant.name
            grammar, seconds, self.rules.checks = await compiler.compile(
                constraint, output_format or OutputFormat(), tenant
            )
            # Even with ignore_eos, nothing else can follow a complete answer.
            stop_tokens = tuple({*self._sampling.stop_tokens, *self.model.tokenizer.eos_token_ids})
            self._sampling = replace(self._sampling, grammar=grammar, grammar_seconds=seconds, stop_tokens=stop_tokens)
        self.body.response_format = self.body.structured_outputs = None  # free them, as the body stays alive

    def forbid_tokens(self, token_ids: list[int]) -> None:
        bad_words = (*self._sampling.bad_words, *((token_id,) for token_id in token_ids))
        self._sampling = replace(self._sampling, bad_words=bad_words)

    async def add_prompt(
        self,
        token_ids: Sequence[int],
        param: str,
        echo: bool = False,
        text: str | None = None,
        images: RequestImages | None = None,
    ) -> None:
        """Adds the prompt's `n` choices. `text` is what the tokens were made from, if the client sent text."""
        model = self.model
        max_tokens = self.body.resolve_max_tokens(model, len(token_ids), self._request.may_lower_max_tokens)
        prompt = Prompt(
            model.tokenizer.pack_token_ids(token_ids, param),
            self.cache_salt,
            images=images.images if images else (),
            adapter=self._request.adapter,
        )
        self.num_prompt_tokens += len(prompt)
        self._check_prompt_logprobs()
        if not echo:
            text = None
        elif text is None:
            text = await model.tokenizer.decode_prompt(token_ids)

        for sample_index in range(self.body.n):
            # An engine always samples a token, even when only the prompt's logprobs are wanted.
            sampling = replace(self._sampling, max_tokens=max(max_tokens, 1), seed=self.body.seed_for(sample_index))
            request = NativeRequest(self._request, self._route, prompt, sampling, model.pool, model.metrics)
            request.pixels = images.pixels if images else None
            self._request.summary.timelines.append(request.times)
            index = len(self._choices)
            choice = Choice(model, self.formatter, request, index, text, max_tokens == 0, self.rules)
            self._choices.append(choice)

    async def run(self) -> Payloads:
        """Runs the choices together, and yields the JSON of the response."""
        streams = [choice.run(self.formatter) for choice in self._choices]
        try:
            async with aclosing(merge_streams(streams)) as payloads:
                async for chunks in payloads:
                    yield chunks
        finally:
            self._fill_summary()

        summary: Json = {}
        if not self.body.stream or self.body.stream_options.include_usage:
            summary["usage"] = self._usage()
        if TIMINGS_HEADER in self._request.headers:
            summary["timings"] = self._choices[0].request.times.stage_durations()
        if not self.body.stream:
            encoded = (msgspec.json.encode(self.formatter.format_choice(each.take_output())) for each in self._choices)
            first = next(encoded)  # formatting a chat's choice adds the prompt's fields to the envelope
            for piece in response_pieces(self.formatter.envelope([]) | summary, chain([first], encoded)):
                yield [piece]
        elif summary:
            yield [msgspec.json.encode(self.formatter.envelope([]) | summary)]

    async def updates(self) -> ChatUpdates:
        """Runs the only choice, and yields its events."""
        [choice] = self._choices

        def update(outputs: list[ChoiceOutput]) -> ChatUpdate:
            if choice.finish_reason == "abort":  # these APIs have no such reason
                raise RequestAborted
            deltas: list[Delta] = []
            for output in outputs:
                deltas += [Delta("text", output.text)] if output.deltas is None and output.utf8 else output.deltas or []
            usage = Usage(
                self.num_prompt_tokens, choice.request.cached_tokens, choice.num_generated, choice.num_reasoning_tokens
            )
            return ChatUpdate(
                self.body.model or self.model.name, deltas, usage, choice.finish_reason, choice.stop_string
            )

        try:
            async with aclosing(choice.run(OutputsAsTheyAre())) as batches:
                async for outputs in batches:
                    yield update(outputs)
        finally:
            self._fill_summary()
        if not self.body.stream:
            yield update([choice.take_output()])

    def _check_prompt_logprobs(self) -> None:
        num_alternatives = self._sampling.prompt_logprobs
        if num_alternatives is None:
            return
        count = self.num_prompt_tokens * self.body.n * (num_alternatives + 1)
        if count > limits.MAX_PROMPT_LOGPROBS:
            message = f"That is {count} prompt logprobs or more; the limit is {limits.MAX_PROMPT_LOGPROBS}."
            raise ApiError(400, f"{message} Send fewer prompts at once.", "logprobs")

    def _fill_summary(self) -> None:
        choices = self._choices
        summary = self._request.summary
        summary.finish_reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
        summary.prompt_tokens = self.num_prompt_tokens
        summary.cached_tokens = sum(choice.request.cached_tokens for choice in choices[:: self.body.n])
        summary.output_tokens = sum(choice.num_generated for choice in choices)
        times = choices[0].request.times
        if times.scheduled is not None:
            summary.queue_seconds = times.scheduled - times.arrived
        if times.first_token is not None:
            summary.first_token_seconds = times.first_token - self._request.arrival_time

    def _usage(self) -> Json:
        summary = self._request.summary
        usage = count_usage(self.num_prompt_tokens, summary.output_tokens or 0)
        usage["prompt_tokens_details"] = {"cached_tokens": summary.cached_tokens}
        if self.rules.output_format:
            reasoning_tokens = sum(choice.num_reasoning_tokens for choice in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage
