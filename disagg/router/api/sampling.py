"""A request's options and the model's defaults, as an engine's Sampling."""

import secrets
from typing import Any

from disagg.protocol import Sampling
from disagg.router.api.requests import Chat, Completion
from disagg.router.api.text import Text
from disagg.router.errors import ApiError

COMPLETION_TOKENS = 16  # OpenAI's default
COLDEST = 1e-5  # any lower temperature is greedy


def answer_length(body: Completion | Chat, text: Text, prompt_len: int, context: int) -> int:
    asked = (body.max_completion_tokens if isinstance(body, Chat) else None) or body.max_tokens
    room = context - prompt_len
    if not prompt_len:
        raise ApiError(400, "The prompt is empty.", "prompt")
    if room < (1 if asked is None else asked):
        wish = f" and asks for {asked} more" if asked else ""
        message = f"The model's context length is {context} tokens, but the prompt has {prompt_len}{wish}."
        raise ApiError(400, message, "prompt", "context_length_exceeded")
    if asked is None:
        usual = text.defaults.get("max_new_tokens") or room if isinstance(body, Chat) else COMPLETION_TOKENS
        asked = min(room, max(usual, body.min_tokens))
    if body.min_tokens > asked:
        raise ApiError(400, f"min_tokens is {body.min_tokens}, but at most {asked} tokens may follow.", "min_tokens")
    return asked


def sampling_for(body: Completion | Chat, text: Text, max_tokens: int, choice: int) -> Sampling:
    def option(name: str, neutral: float) -> Any:
        return next(value for value in (getattr(body, name), text.defaults.get(name), neutral) if value is not None)

    text.check(body.stop_token_ids, "stop_token_ids")
    text.check(list(body.logit_bias), "logit_bias")
    if isinstance(body, Chat) and body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = (body.top_logprobs if body.logprobs else None) if isinstance(body, Chat) else body.logprobs
    temperature = float(option("temperature", 1))
    return Sampling(
        max_tokens=max_tokens,
        temperature=temperature if temperature >= COLDEST else 0.0,
        top_p=float(option("top_p", 1)),
        top_k=min(max(option("top_k", 0), 0), text.vocab_size),
        min_p=float(option("min_p", 0)),
        seed=secrets.randbits(64) if body.seed is None else (body.seed + (choice << 48)) % (1 << 64),
        min_tokens=body.min_tokens,
        stop_tokens=(*body.stop_token_ids, *(() if body.ignore_eos else text.eos)),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=float(option("repetition_penalty", 1)),
        logit_bias=tuple(body.logit_bias.items()),
        logprobs=logprobs,
        prompt_logprobs=logprobs if isinstance(body, Completion) and body.echo else None,
    )
