"""Pieces in OpenAI's two formats."""

import time
from typing import Any

from disagg.router.api.choice import Choice, Piece, Scored
from disagg.router.api.requests import Generation
from disagg.router.api.text import Text

Json = dict[str, Any]


class CompletionReply:
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, body: Generation, text: Text) -> None:
        self._body, self._text = body, text
        kind = self.CHUNK if body.stream else self.WHOLE
        self._head = {
            "id": f"{self.ID_PREFIX}-{request_id}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def of(self, pieces: list[Piece]) -> Json:
        return {**self._head, "choices": [self._choice(piece) for piece in pieces]}

    def _choice(self, piece: Piece) -> Json:
        logprobs = self._logprobs(piece.scored) if piece.scored else None
        choice = {"index": piece.index, **self._content(piece), "logprobs": logprobs}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
        return choice | {"finish_reason": piece.finish_reason}

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in scored],
            "top_logprobs": [self._top(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        if scored.logprobs is None:
            return None
        both = (*scored.logprobs.top, (scored.token, scored.logprobs.chosen))
        return {self._name(token): logprob for token, logprob in both}

    def _name(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._text.token_bytes(token).decode(errors="backslashreplace")


class ChatReply(CompletionReply):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request_id: str, model: str, body: Generation, text: Text) -> None:
        super().__init__(request_id, model, body, text)
        self._begun: set[int] = set()

    def _content(self, piece: Piece) -> Json:
        message = (
            {"content": piece.text} if piece.index in self._begun else {"role": "assistant", "content": piece.text}
        )
        self._begun.add(piece.index)
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "content": [
                self._entry(token, logprobs.chosen) | {"top_logprobs": [self._entry(*each) for each in logprobs.top]}
                for token, logprobs, _ in scored
                if logprobs
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._text.token_bytes(token))}


def usage(choices: list[Choice], n: int) -> Json:
    prompts = [choice.job for choice in choices[::n]]
    prompt_tokens, generated = sum(job.prompt_len for job in prompts), sum(choice.generated for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in prompts)},
    }
