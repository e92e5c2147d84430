"""The path that completions and chat completions share: from tokenized prompts to the payloads of the response."""

import sys
from contextlib import aclosing, closing

import msgspec
from msgspec.structs import replace

from disagg.protocol import FAILURES, GRAMMAR_TOO_COSTLY, NO_TOKEN_FITS, NON_FINITE_LOGITS, Logprobs, TokenOutput
from disagg.router import limits
from disagg.router.apis.merge import merge_streams
from disagg.router.apis.native.formatting import ChoiceOutput, ResponseFormatter, TokenLogprobs
from disagg.router.apis.native.serving import GenerationRequest, ServedModel
from disagg.router.apis.structured.grammars import Constraint
from disagg.router.apis.structured.output_parser import OutputFormat, OutputParser
from disagg.router.apis.text.detokenizer import StopStringMatcher
from disagg.router.backends.native import NativeRequest, Prompt
from disagg.router.dispatch import parse_route_header
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, Payloads, response_pieces

TIMINGS_HEADER = "X-Disagg-Timings"
LOGPROB_BYTES = 120  # one logprob from an engine, as Python objects
LOGIT_BIAS_BYTES = 192  # likewise, in the options and in the sampling parameters
TOKEN_ID_BYTES = 48  # likewise
PROMPT_LOGPROBS_PER_TURN = 128  # tokens
ENGINE_FAILURES = {
    NO_TOKEN_FITS: (
        400,
        "No token can continue the answer. Its schema or grammar is too complex at this point, or conflicts with "
        "another option, such as bad_words or allowed_token_ids.",
    ),
    GRAMMAR_TOO_COSTLY: (
        429,
        "The schema or grammar takes more time or memory than the engine can spare. Simplify it, or ask for fewer "
        "answers at once.",
    ),
    NON_FINITE_LOGITS: (500, "The model's logits are NaN or infinite. Its weights or its dtype may be at fault."),
}


class Generation:
    """All the choices of one request."""

    def __init__(
        self, model: ServedModel, request: ApiRequest, body: GenerationRequest, formatter: ResponseFormatter
    ) -> None:
        self.model = model
        self.body = body
        self.formatter = formatter
        self.num_prompt_tokens = 0  # a prompt counts once, however many choices it has
        self._request = request
        self._ticket = request.ticket
        self._route = parse_route_header(request.headers, model.pool.instances, self._ticket.tenant)
        if body.priority < 0:
            self._ticket.tenant.require_operator("set a priority below 0", "priority")
        self._cache_salt = self._ticket.tenant.cache_salt(body.cache_salt)
        self._sampling = body.to_sampling_params(model.tokenizer)
        self._choices: list[Choice] = []
        self._output_format: OutputFormat | None = None
        num_token_ids = len(self._sampling.allowed_token_ids) + sum(map(len, self._sampling.bad_words))
        self._ticket.hold(LOGIT_BIAS_BYTES * len(body.logit_bias) + TOKEN_ID_BYTES * num_token_ids)
        if body.stream and body.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed.", "prompt_logprobs")

    async def constrain(self, constraint: Constraint, output_format: OutputFormat | None = None) -> None:
        """Call it before adding prompts. With an output format, each choice's text is parsed."""
        self._output_format = output_format
        if constraint.answer or constraint.functions:
            await self._ticket.take_turn()
            compiler, tenant = self.model.tokenizer.grammars, self._ticket.tenant.name
            grammar, seconds, _ = await compiler.compile(constraint, output_format or OutputFormat(), tenant)
            self._ticket.hold(sys.getsizeof(grammar))
            # Even with ignore_eos, nothing else can follow a complete answer.
            stop_tokens = tuple({*self._sampling.stop_tokens, *self.model.tokenizer.eos_token_ids})
            self._sampling = replace(self._sampling, grammar=grammar, grammar_seconds=seconds, stop_tokens=stop_tokens)
        self.body.response_format = self.body.structured_outputs = None  # freed now, as the body is kept

    def forbid_tokens(self, token_ids: list[int]) -> None:
        bad_words = (*self._sampling.bad_words, *((token_id,) for token_id in token_ids))
        self._sampling = replace(self._sampling, bad_words=bad_words)

    async def add_prompt(self, token_ids: list[int], param: str, echo: bool = False, text: str | None = None) -> None:
        """Adds the prompt's `n` choices. `text` is what the tokens were made from, if the client sent text."""
        model = self.model
        max_tokens = self.body.resolve_max_tokens(model, len(token_ids), self._request.may_lower_max_tokens)
        prompt = Prompt(model.tokenizer.pack_token_ids(token_ids, param), self._cache_salt)
        self._ticket.hold(prompt.num_bytes)
        self.num_prompt_tokens += len(prompt)
        self._check_prompt_logprobs()
        if not echo:
            text = None
        elif text is None:
            text = await model.tokenizer.decode_prompt(token_ids, self._ticket)
        else:
            self._ticket.hold(sys.getsizeof(text))

        for sample_index in range(self.body.n):
            # An engine always samples a token, even when only the prompt's logprobs are wanted.
            sampling = replace(self._sampling, max_tokens=max(max_tokens, 1), seed=self.body.seed_for(sample_index))
            request = NativeRequest(
                self._request.request_id, self._ticket, self._route, prompt, sampling, model.pool, model.metrics
            )
            index = len(self._choices)
            choice = Choice(model, self.formatter, request, index, text, max_tokens == 0, self._output_format)
            self._choices.append(choice)

    async def run(self) -> Payloads:
        """Runs the choices together."""
        try:
            async with aclosing(merge_streams([choice.run() for choice in self._choices])) as payloads:
                async for chunks in payloads:
                    yield chunks
        finally:
            self._fill_summary()

        summary: Json = {}
        if not self.body.stream or self.body.stream_options.include_usage:
            summary["usage"] = self._usage()
        if TIMINGS_HEADER in self._request.headers:
            summary["timings"] = self._choices[0].request.times.stage_durations()
        fields = self.formatter.envelope([]) | summary
        if not self.body.stream:
            encoded = [choice.encoded for choice in self._choices]
            self._choices.clear()
            self._ticket.release(sum(map(len, encoded)))
            yield response_pieces(fields, encoded)
        elif summary:
            yield [msgspec.json.encode(fields)]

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
        usage = _count_usage(self.num_prompt_tokens, summary.output_tokens or 0)
        usage["prompt_tokens_details"] = {"cached_tokens": summary.cached_tokens}
        parsers = [choice.parser for choice in self._choices if choice.parser]
        if parsers:
            reasoning_tokens = sum(parser.num_reasoning_tokens for parser in parsers)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


class Choice:
    """Runs one choice on the engines, and turns its tokens into text."""

    def __init__(
        self,
        model: ServedModel,
        formatter: ResponseFormatter,
        request: NativeRequest,
        index: int,
        echo: str | None,
        prompt_only: bool,
        output_format: OutputFormat | None,
    ) -> None:
        self.request = request
        self.num_generated = 0
        self.finish_reason: str | None = None
        self.parser = OutputParser(output_format, formatter.body.stream) if output_format else None
        self.encoded = b""  # the finished choice, unless it is streamed
        self._model = model
        self._formatter = formatter
        self._body = formatter.body
        self._ticket = request.ticket
        self._echo = echo  # the prompt's text, if the response repeats it
        self._prompt_only = prompt_only  # max_tokens is 0
        self._output = ChoiceOutput(index)  # what has not been encoded yet
        self._held = 0  # how much of that the ticket holds
        self._detokenizer = model.tokenizer.detokenizer(request.prompt.token_ids)
        self._stop_matcher = StopStringMatcher(self._body.stop, self._body.include_stop_str_in_output)
        self._text_offset = len(echo or "")
        self._hidden_tokens: set[int] = set()
        if self._body.skip_special_tokens:  # except those that the parser must see
            self._hidden_tokens = model.tokenizer.special_tokens_outside(
                output_format.literals if output_format else ()
            )
        self._chunk_template: tuple[bytes, bytes] | None = None

    async def run(self) -> Payloads:
        """Yields its chunks, if it is streamed."""
        stream = self._body.stream
        if self._prompt_only:
            await self._score_prompt()
            if stream:
                yield self._take_chunk()
        else:
            with closing(self.request):
                async with aclosing(self._model.dispatcher.dispatch(self.request)) as batches:
                    async for tokens in batches:
                        chunks: list[bytes] = []
                        shows_prompt = self._echo is not None or tokens[0].prompt_logprobs is not None
                        if shows_prompt and self.num_generated == 0:
                            _raise_if_failed(tokens[0])
                            await self._add_prompt(tokens[0].prompt_logprobs)
                            if stream:
                                chunks += self._take_chunk()
                        self._add_tokens(tokens, chunks)
                        if not stream:
                            self._account_for_output()
                        elif self.num_generated:  # a failure at the first token still gets its HTTP status
                            yield chunks
                        if self.finish_reason:
                            break
                        _raise_if_failed(tokens[-1])
                await self._ticket.take_turn()  # many choices may finish in the same step

        self._ticket.finish_choices(1)
        if not stream:
            if self.parser:
                self._output.message = self.parser.take()
            self.encoded = msgspec.json.encode(self._formatter.format_choice(self._output))
            self._reset_output()
            self._ticket.hold(len(self.encoded))

    def _add_tokens(self, tokens: list[TokenOutput], chunks: list[bytes]) -> None:
        body = self._body
        for token in tokens:
            is_last = token.finish_reason is not None
            if token.finish_reason in FAILURES:
                return
            self.num_generated += 1
            new_text = "" if self._is_hidden(token) else self._detokenizer.push(token.token)
            if is_last:
                new_text += self._detokenizer.flush()
            text, stopped = self._stop_matcher.push(new_text, self.num_generated > body.min_tokens, is_last)
            if self._chunk_template and not (stopped or is_last):
                if text:
                    chunks.append(msgspec.json.encode(text).join(self._chunk_template))
                continue

            output = self._output
            output.utf8 += text.encode()
            output.token_ids.append(token.token)
            if self.parser:
                self.parser.push(text, stopped or is_last)
            if stopped or is_last:
                self._finish("stop" if stopped else token.finish_reason)
            if token.logprobs:
                self._formatter.add_logprobs(output, [TokenLogprobs(token.token, token.logprobs, self._text_offset)])
            self._text_offset += len(new_text)
            if body.stream:
                chunks += self._take_chunk()
            if stopped:
                return

    def _finish(self, reason: str | None) -> None:
        if reason == "stop" and self.parser and self.parser.num_calls:
            reason = "tool_calls"
        self.finish_reason = self._output.finish_reason = reason
        self._output.stop_string = self._stop_matcher.matched

    def _is_hidden(self, token: TokenOutput) -> bool:
        if token.finish_reason == "stop" and not self._body.include_stop_str_in_output:
            return True
        return token.token in self._hidden_tokens

    def _take_chunk(self) -> list[bytes]:
        """The output so far as a chunk, unless there is nothing to show."""
        output = self._output
        self._reset_output()
        has_text = bool(output.utf8)
        if self.parser:
            output.message = self.parser.take()
            has_text = bool(output.message)
        if not (has_text or output.logprobs or output.finish_reason or self._body.return_token_ids):
            return []
        usage = None
        if self._body.stream_options.continuous_usage_stats:
            usage = _count_usage(len(self.request.prompt), self.num_generated)
        chunk = self._formatter.encode_chunk(output, usage)
        if not self._chunk_template and not self.parser:
            self._chunk_template = self._formatter.chunk_template(output.index)
        return [chunk]

    def _account_for_output(self) -> None:
        num_bytes = self._output.num_bytes
        self._ticket.hold(num_bytes - self._held)
        self._held = num_bytes

    def _reset_output(self) -> None:
        self._output = ChoiceOutput(self._output.index)
        if self._held:
            self._ticket.release(self._held)
            self._held = 0

    async def _score_prompt(self) -> None:
        """An engine is needed only for the prompt's logprobs. The one token that it samples is dropped."""
        prompt_logprobs = None
        if self.request.sampling.prompt_logprobs is not None:
            with closing(self.request):
                async with aclosing(self._model.dispatcher.dispatch(self.request)) as batches:
                    [output] = await anext(batches)
            _raise_if_failed(output)
            prompt_logprobs = output.prompt_logprobs
        await self._add_prompt(prompt_logprobs)
        self._finish("length")

    async def _add_prompt(self, prompt_logprobs: list[Logprobs] | None) -> None:
        """Adds its text and its logprobs. Empties `prompt_logprobs` as it goes, as their JSON is smaller."""
        bytes_per_token = LOGPROB_BYTES * (1 + (self.request.sampling.prompt_logprobs or 0))
        self._ticket.hold(bytes_per_token * len(prompt_logprobs or ()))
        await self._ticket.take_turn()
        prompt_text = self._echo or ""
        self._output.utf8 += prompt_text.encode()
        self._account_for_output()
        if prompt_logprobs is None:
            return

        tokenizer = self._model.tokenizer
        detokenizer = tokenizer.detokenizer()
        token_ids = self.request.prompt.token_ids
        text_offset = 0
        prompt_logprobs.reverse()
        for start in range(0, len(token_ids), PROMPT_LOGPROBS_PER_TURN):
            await self._ticket.take_turn()
            num_left = len(prompt_logprobs)
            entries = []
            for position, token_id in enumerate(token_ids[start : start + PROMPT_LOGPROBS_PER_TURN], start):
                entries.append(TokenLogprobs(token_id, prompt_logprobs.pop() if position else None, text_offset))
                is_special = token_id in tokenizer.special_token_ids
                if is_special and not prompt_text.startswith(tokenizer.decode([token_id]), text_offset):
                    continue  # the tokenizer added it, as it does a BOS, so it takes no room in the text
                text_offset += len(detokenizer.push(token_id))
            if self._echo is not None and self._body.num_logprobs() is not None:
                self._formatter.add_logprobs(self._output, entries)
            if self._body.prompt_logprobs is not None:
                self._formatter.add_prompt_logprobs(self._output, entries)
            self._ticket.release(bytes_per_token * (num_left - len(prompt_logprobs)))
            self._account_for_output()


def _raise_if_failed(output: TokenOutput) -> None:
    if output.finish_reason in ENGINE_FAILURES:
        raise ApiError(*ENGINE_FAILURES[output.finish_reason], code=output.finish_reason)


def _count_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
