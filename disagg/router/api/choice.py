"""One choice of a reply: its tokens become pieces of text."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.protocol import Logprobs, Token
from disagg.router.api.detokenizer import Detokenizer, StopStrings
from disagg.router.api.requests import Generation
from disagg.router.api.text import Text
from disagg.router.native.job import Job


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None  # a prompt's first token has none
    offset: int  # of its text in the choice's


@dataclass
class Piece:
    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.scored += later.scored
        self.finish_reason = later.finish_reason


@dataclass
class Choice:
    index: int
    job: Job
    echo: str | None  # the prompt's text, if it is to be repeated
    silent: bool  # max_tokens is 0
    generated: int = 0

    async def pieces(
        self, generate: Callable[[Job], AsyncGenerator[Token, None]], text: Text, body: Generation
    ) -> AsyncGenerator[Piece, None]:
        job, offset = self.job, len(self.echo or "")
        if self.silent and job.sampling.prompt_logprobs is None:
            yield Piece(self.index, self.echo or "", finish_reason="length")
            return
        words = Detokenizer(text.decode, job.tokens)
        stops = StopStrings(body.stop, body.include_stop_str_in_output)
        async with aclosing(generate(job)) as tokens:
            async for token in tokens:
                if self.echo is not None and not self.generated:
                    scored = self._scored_prompt(text, token)
                    yield Piece(self.index, self.echo, [], scored, "length" if self.silent else None)
                    if self.silent:
                        return
                self.generated += 1
                reason, special = token.finish_reason, body.skip_special_tokens and token.token in text.special
                hidden = special or (reason == "stop" and not body.include_stop_str_in_output)
                new = ("" if hidden else words.push(token.token)) + (words.rest() if reason else "")
                shown, stopped = stops.push(new, self.generated > body.min_tokens, last=reason is not None)
                scored = [Scored(token.token, token.logprobs, offset)] if token.logprobs else []
                offset += len(new)
                yield Piece(self.index, shown, [token.token], scored, "stop" if stopped else reason)
                if stopped:
                    return

    def _scored_prompt(self, text: Text, first: Token) -> list[Scored]:
        if first.prompt_logprobs is None:
            return []
        words, scored, offset = Detokenizer(text.decode), [], 0
        for token, logprobs in zip(self.job.tokens, [None, *first.prompt_logprobs], strict=False):
            scored.append(Scored(token, logprobs, offset))
            added = token in text.special and not (self.echo or "").startswith(text.decode([token]), offset)
            offset += 0 if added else len(words.push(token))  # a BOS that the tokenizer added is not in the text
        return scored
