"""One choice of a request on the built-in engine: detokenization, stop strings and output parsing."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field

from disagg.protocol import FAILURES, GRAMMAR_TOO_COSTLY, NO_TOKEN_FITS, NON_FINITE_LOGITS, Logprobs, TokenOutput
from disagg.router.apis.events import malformed_call
from disagg.router.apis.native.formatting import (
    ChoiceOutput,
    ChunkT,
    ChunkWriter,
    ResponseFormatter,
    TokenLogprobs,
    count_usage,
)
from disagg.router.apis.native.serving import ServedModel
from disagg.router.apis.native.thinking_budget import ThinkingBudget
from disagg.router.apis.structured.output_parser import OutputFormat, OutputParser
from disagg.router.apis.structured.stop_strings import StopStringMatcher
from disagg.router.backends.native import NativeRequest
from disagg.router.dispatch import RequestAborted
from disagg.router.errors import ApiError
from disagg.router.event_loop import yield_if_busy

PROMPT_LOGPROBS_SLICE = 128  # tokens that are formatted without yielding to the event loop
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


@dataclass
class AnswerRules:
    """How a request's output is parsed and checked. All its choices share these rules."""

    output_format: OutputFormat | None = None  # None if all the text is content
    checks: dict[str | None, bytes] = field(default_factory=dict)  # as in `Grammar`
    thinking_budget: ThinkingBudget | None = None
    include_reasoning: bool = True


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
        rules: AnswerRules,
    ) -> None:
        self.request = request
        self.num_generated = 0
        self.finish_reason: str | None = None
        self._model = model
        self._rules = rules
        self._formatter = formatter
        self._body = formatter.body
        self._echo = echo  # the prompt's text, if the response repeats it
        self._prompt_only = prompt_only  # max_tokens is 0
        self._output = ChoiceOutput(index)  # new since the last `take_output`
        self._detokenizer = model.tokenizer.detokenizer(request.prompt.token_ids)
        self._stop_matcher = StopStringMatcher(self._body.stop, self._body.include_stop_str_in_output)
        output_format = rules.output_format
        self._parser = OutputParser(output_format, self._stop_matcher) if output_format else None
        self._content: list[str] = []  # kept only if it must be checked at the end
        if self._parser and None in rules.checks:
            self._parser.message.content = self._content
        self._stop_token_text = ""  # the stop token's text, if the content includes it
        self._has_output = False
        self._is_plain = False  # True once chunks differ only in their text, which allows a fast path
        self._text_offset = len(echo or "")
        self._hidden_tokens: set[int] = set()
        if self._body.skip_special_tokens:  # except those that the parser must see
            self._hidden_tokens = model.tokenizer.special_tokens_outside(
                output_format.literals if output_format else ()
            )

    @property
    def stop_string(self) -> str | None:
        return self._stop_matcher.matched

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens if self._parser else 0

    async def run(self, writer: ChunkWriter[ChunkT]) -> AsyncGenerator[list[ChunkT], None]:
        """Yields its chunks if it is streamed. Otherwise, call `take_output` afterwards."""
        stream = self._body.stream
        with closing(self.request), suppress(RequestAborted):
            if self._prompt_only:
                await self._score_prompt()
                if stream:
                    yield self._take_chunk(writer)
            while not self.finish_reason:  # dispatches again after the thinking budget has forced tokens
                async with aclosing(self._model.dispatcher.dispatch(self.request)) as batches:
                    async for tokens in batches:
                        chunks: list[ChunkT] = []
                        shows_prompt = self._echo is not None or tokens[0].prompt_logprobs is not None
                        if shows_prompt and self.num_generated == 0:
                            _raise_if_failed(tokens[0])
                            await self._add_prompt(tokens[0].prompt_logprobs)
                            if stream:
                                chunks += self._take_chunk(writer)
                        has_diverged = self._add_tokens(tokens, writer, chunks)
                        if self._parser or self._rules.checks:
                            await self._check_answer()
                        if stream and self.num_generated:  # a failure at the first token still gets its HTTP status
                            yield chunks
                        if self.finish_reason or has_diverged:
                            break
                        _raise_if_failed(tokens[-1])
            await yield_if_busy()  # many choices may finish in the same step
        if not self.finish_reason:
            self._abort()
            if stream:
                yield self._take_chunk(writer)

    def take_output(self) -> ChoiceOutput:
        """Returns the output that is new since the last call."""
        output, self._output = self._output, ChoiceOutput(self._output.index)
        if self._parser:
            deltas = self._parser.message.take_deltas()
            output.deltas = [each for each in deltas if each.kind != "reasoning" or self._rules.include_reasoning]
        if self._body.return_token_ids and not self._has_output:
            output.prompt_token_ids = self.request.prompt.token_ids
        self._has_output = True
        return output

    def _add_tokens(self, tokens: list[TokenOutput], writer: ChunkWriter[ChunkT], chunks: list[ChunkT]) -> bool:
        """Returns True if the thinking budget forced tokens. The engine must then resume from `request.generated`."""
        budget = self._rules.thinking_budget
        for token in tokens:
            if self.finish_reason or token.finish_reason in FAILURES:
                break
            if budget and self._parser and budget.is_spent(self._parser) and not self._detokenizer.is_mid_character:
                forced = budget.close_reasoning(self.request, self.num_generated, token)
                if forced:
                    for each in forced:
                        self._add_token(each, writer, chunks)
                    return True
            self._add_token(token, writer, chunks)
        return False

    def _add_token(self, token: TokenOutput, writer: ChunkWriter[ChunkT], chunks: list[ChunkT]) -> None:
        is_last = token.finish_reason is not None
        self.num_generated += 1
        may_stop = self.num_generated > self._body.min_tokens
        new_text = "" if self._is_hidden(token) else self._detokenizer.push(token.token)
        if is_last:
            self._stop_token_text = new_text if token.finish_reason == "stop" else ""
            new_text += self._detokenizer.flush()
        if self._parser:
            text = new_text
            self._parser.push(new_text, may_stop)
            if is_last or self.stop_string:
                self._parser.finish(is_cut=token.finish_reason == "length")
        else:
            text, stopped = self._stop_matcher.push(new_text, may_stop, is_last)
            if self._is_plain and not (stopped or is_last):
                if text:
                    chunks.append(writer.write_text(self._output.index, text))
                return
            if None in self._rules.checks:
                self._content.append(text)

        output = self._output
        output.utf8 += text.encode()
        output.token_ids.append(token.token)
        if is_last or self.stop_string:
            self._finish("stop" if self.stop_string else token.finish_reason)
        if token.logprobs:
            self._formatter.add_logprobs(output, [TokenLogprobs(token.token, token.logprobs, self._text_offset)])
        self._text_offset += len(new_text)
        if self._body.stream:
            chunks += self._take_chunk(writer)

    async def _check_answer(self) -> None:
        """Runs before the chunks that complete a tool call or the answer are sent, as the client acts on those."""
        message = self._parser.message if self._parser else None
        if message and message.malformed_call:
            raise malformed_call(message.malformed_call, self.stop_string)
        for name, arguments in message.take_whole_calls() if message else ():
            await self._check(name, arguments)
        if self.finish_reason == "stop" and not self.stop_string:
            await self._check(None, "".join(self._content).removesuffix(self._stop_token_text))

    async def _check(self, tool: str | None, text: str) -> None:
        """Checks a tool's arguments, or else the content, against the schema rules that the grammar cannot enforce."""
        check, tenant = self._rules.checks.get(tool), self.request.context.tenant.name
        if check and (miss := await self._model.tokenizer.grammars.check(check, text, tenant)):
            what = f"The model's arguments for {tool} do" if tool else "The model's answer does"
            message = f"{what} not fit the schema. {miss} Send the request again, or state that rule in the prompt."
            raise ApiError(500, message, code="schema_mismatch")

    def _abort(self) -> None:
        """A trainer's pause has ended the answer. The text that was being held back is released."""
        text = self._detokenizer.flush()
        if self._parser:
            self._parser.push(text, False)
            self._parser.finish(is_cut=True)
        else:
            text, _ = self._stop_matcher.push(text, False, True)
        self._output.utf8 += text.encode()
        self._finish("abort")

    def _finish(self, reason: str | None) -> None:
        if reason == "stop" and self._parser and self._parser.message.num_calls:
            reason = "tool_calls"
        self.finish_reason = self._output.finish_reason = reason
        self._output.stop_string = self.stop_string

    def _is_hidden(self, token: TokenOutput) -> bool:
        if token.finish_reason == "stop" and not self._body.include_stop_str_in_output:
            return True
        return token.token in self._hidden_tokens

    def _take_chunk(self, writer: ChunkWriter[ChunkT]) -> list[ChunkT]:
        """The output so far as a chunk, unless there is nothing to show."""
        body = self._body
        output = self.take_output()
        has_text = bool(output.utf8 or output.echo if output.deltas is None else output.deltas)
        if not (has_text or output.logprobs or output.finish_reason or body.return_token_ids):
            return []
        has_usage = body.stream_options.continuous_usage_stats
        has_extras = has_usage or body.return_token_ids or body.num_logprobs() is not None
        self._is_plain = not (has_extras or self._rules.checks)
        return [writer.write(output, count_usage(len(self.request.prompt), self.num_generated) if has_usage else None)]

    async def _score_prompt(self) -> None:
        """An engine is needed only for the prompt's logprobs. The one token that it samples is dropped."""
        prompt_logprobs = None
        if self.request.sampling.prompt_logprobs is not None:
            async with aclosing(self._model.dispatcher.dispatch(self.request)) as batches:
                [output] = await anext(batches)
            _raise_if_failed(output)
            prompt_logprobs = output.prompt_logprobs
        await self._add_prompt(prompt_logprobs)
        self._finish("length")

    async def _add_prompt(self, prompt_logprobs: list[Logprobs] | None) -> None:
        """Adds the prompt's text and logprobs to the output. Empties `prompt_logprobs` to free memory."""
        await yield_if_busy()
        prompt_text = self._output.echo = self._echo or ""
        if prompt_logprobs is None:
            return

        tokenizer = self._model.tokenizer
        detokenizer = tokenizer.detokenizer()
        token_ids = self.request.prompt.token_ids
        text_offset = 0
        prompt_logprobs.reverse()
        for start in range(0, len(token_ids), PROMPT_LOGPROBS_SLICE):
            await yield_if_busy()
            entries = []
            for position, token_id in enumerate(token_ids[start : start + PROMPT_LOGPROBS_SLICE], start):
                entries.append(TokenLogprobs(token_id, prompt_logprobs.pop() if position else None, text_offset))
                is_special = token_id in tokenizer.special_token_ids
                if is_special and not prompt_text.startswith(tokenizer.decode([token_id]), text_offset):
                    continue  # the tokenizer added it, as it does a BOS, so it is not in the text
                text_offset += len(detokenizer.push(token_id))
            if self._echo is not None and self._body.num_logprobs() is not None:
                self._formatter.add_logprobs(self._output, entries)
            if self._body.prompt_logprobs is not None:
                self._formatter.add_prompt_logprobs(self._output, entries)


def _raise_if_failed(output: TokenOutput) -> None:
    if output.finish_reason in ENGINE_FAILURES:
        raise ApiError(*ENGINE_FAILURES[output.finish_reason], code=output.finish_reason)
