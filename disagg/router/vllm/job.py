"""Divides a request into jobs. A hand-off's KV can be read only once, so each prompt and choice needs its own."""

from dataclasses import dataclass, field
from typing import Any, Literal

from disagg.router.pins import Pins
from disagg.router.vllm.server import Json

Need = Literal["any", "prefill", "decode", "both"]
ONE_INSTANCE_OPTIONS = (
    *("prompt_logprobs", "prompt_logprob_token_ids"),  # decode has no logits for a prompt that it has received
    "prompt_embeds",  # may hold several prompts
    "truncate_prompt_tokens",  # may depend on max_tokens, which differs between the legs
)


@dataclass(frozen=True)
class Job:
    label: str  # vLLM's request id
    path: str
    body: Json | None
    need: Need
    pins: Pins = field(default_factory=Pins)
    repeats_a_prompt: bool = False


def count_choices(body: Json) -> int:
    return len(_prompts(body) or [None]) * (_n(body) or 1)


def divide(label: str, path: str, body: Json, pins: Pins, disaggregated: bool) -> list[Job]:
    """One job for each choice of the reply, in order, or one for them all."""
    prompts, n = _prompts(body), _n(body)
    if pins.alone or not disaggregated:
        return [Job(label, path, body, "any", pins)]
    if _length(body) in (0, 1):  # nothing would be left for decode
        return [Job(label, path, body, "prefill", pins)]
    if not prompts or not n or _needs_one_instance(body, n):  # vLLM itself says what is wrong with a malformed one
        return [Job(label, path, body, "decode", pins)]
    if len(prompts) * n == 1:
        return [Job(label, path, body, "both", pins)]
    bodies = [body | prompt | _choice(body, choice) for prompt in prompts for choice in range(n)]
    return [Job(f"{label}.{index}", path, each, "both", pins, index % n > 0) for index, each in enumerate(bodies)]


def _prompts(body: Json) -> list[Json]:
    """What to put into the body for each. Empty if the list is malformed."""
    prompt = body.get("prompt")
    if "messages" in body or not isinstance(prompt, list) or (kinds := set(map(type, prompt))) == {int}:
        return [{}]
    return [{"prompt": each} for each in prompt] if kinds in ({str}, {list}) else []


def _n(body: Json) -> int | None:
    n = 1 if body.get("n") is None else body["n"]
    return n if type(n) is int and n > 0 else None


def _choice(body: Json, choice: int) -> Json:
    seed = body.get("seed")
    return {"n": 1} | ({"seed": seed + choice} if type(seed) is int and seed != -1 else {})  # as vLLM seeds its own


def _length(body: Json) -> Any:
    newer = body.get("max_completion_tokens") if "messages" in body else None
    return body.get("max_tokens") if newer is None else newer


def _needs_one_instance(body: Json, n: int) -> bool:
    greedy = body.get("temperature") == 0  # vLLM refuses that with several choices
    special = any(body.get(name) is not None for name in ONE_INSTANCE_OPTIONS)
    return special or bool(body.get("echo") or body.get("use_beam_search")) or (greedy and n > 1)
