"""`--parity`: for each prefill-decode pair, compares logprobs after a KV transfer with those of decode alone."""

import asyncio
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from math import ceil, isfinite, sqrt
from statistics import fmean, median
from typing import Any
from uuid import uuid4

from launcher.accuracy.pictures import image_chats
from launcher.accuracy.report import EvalResult, prove_transfer
from launcher.api_client import ROUTE_HEADER, ApiClient, RequestFailed, StatusDelta, StatusSnapshot
from launcher.harness import progress_bar
from topology.errors import Refused

NEW_TOKENS = 32
TOP_LOGPROBS = 10
MIN_CONTEXT = 2 * NEW_TOKENS
REPEATED_TOKENS = 12  # length of the cue that starts the copy; with fewer, the model is not confident
LONG_PROMPT = 1100  # more than one prefill chunk or KV frame
STABLE_MEDIAN_POSITIONS = 8  # a median over fewer positions is noisier, so its tolerance is widened


@dataclass(frozen=True)
class GreedyToken:
    token: str
    top_logprobs: dict[str, float]


@dataclass(frozen=True)
class ImageChat:
    messages: list[dict[str, Any]]
    num_tokens: int

    def __len__(self) -> int:
        return self.num_tokens


ParityPrompt = list[int] | ImageChat
Continuation = list[GreedyToken] | RequestFailed


@dataclass(frozen=True)
class ParityTolerance:
    """Logprob tolerances. Rounding errors are small; wrong KV shifts many positions (drift) or one by a lot (jump)."""

    drift: float  # the median, over positions, of the mean difference in the top logprobs
    jump: float  # the difference in a chosen token's logprob, at any one position

    def scaled(self, factor: float) -> "ParityTolerance":
        return ParityTolerance(self.drift * factor, self.jump * factor)


TOLERANCES = {
    "float32": ParityTolerance(0.005, 0.5),
    "float16": ParityTolerance(0.1, 1.0),
    "bfloat16": ParityTolerance(0.3, 1.5),
    "fp8": ParityTolerance(0.6, 2.5),
}


@dataclass(frozen=True)
class LogprobComparison:
    compared: int  # positions after the first token
    drift: float
    jump: float
    position: int | None  # of the first divergence, where 0 is the first token
    problem: str | None


async def check_parity(client: ApiClient, status: StatusSnapshot, tolerance_factor: float, result: EvalResult) -> None:
    """Adds two checks to `result` for each prefill-decode pair: the logprobs agree, and the KV was transferred."""
    prompts = await _prompts_for(client, status)
    kv_dtypes = [instance.kv_cache_dtype for instance in status.instances]
    tolerance = tolerance_for(status.dtype, kv_dtypes).scaled(tolerance_factor)
    prefills = _route_names(status, "prefill")
    decodes = _route_names(status, "decode")
    result.details.update(tolerance=asdict(tolerance), pairs=[])
    with progress_bar("parity", len(prompts) * len(decodes) * (len(prefills) + 1)) as advance:

        async def generate_all(route: str) -> list[Continuation]:
            return await asyncio.gather(*(_generate(client, prompt, route, advance) for prompt in prompts))

        references = {decode: await generate_all(decode) for decode in decodes}
        before = await client.settled_status()
        for prefill, decode in product(prefills, decodes):
            handoffs = await generate_all(f"{prefill},{decode}")
            after = await client.settled_status()
            delta = StatusDelta(before, after)
            _check_pair(f"{prefill} -> {decode}", prompts, handoffs, references[decode], tolerance, delta, result)
            before = after


def _route_names(status: StatusSnapshot, role: str) -> list[str]:
    """The routing targets of a role. Each DP rank has its own KV cache and connections, so it is tested separately."""
    names = []
    for instance in status.with_role(role):
        names += [f"{instance.name}/{rank}" for rank in range(instance.dp)] if instance.dp > 1 else [instance.name]
    return names


async def _prompts_for(client: ApiClient, status: StatusSnapshot) -> list[ParityPrompt]:
    context = client.max_model_len or 2048
    if context < MIN_CONTEXT:
        raise Refused(f"--parity needs a context of {MIN_CONTEXT} tokens, not {context}. Raise --max-model-len.")
    opening = (await client.post("/tokenize", {"prompt": "Copy"}))["tokens"]  # with BOS, for models that need it
    block_size = max(instance.block_size or 0 for instance in status.instances)
    chats = await _image_chats(client, context) if status.engine == "native" else []
    return [*copy_prompts(opening, await client.common_token_ids(), block_size, context), *chats]


async def _image_chats(client: ApiClient, max_model_len: int) -> list[ImageChat]:
    """Those that fit the context. A model that takes no images refuses them all."""
    chats = []
    for messages in image_chats():
        try:
            chats.append(ImageChat(messages, (await client.post("/tokenize", {"messages": messages}))["count"]))
        except RequestFailed as error:
            if error.status != 400:
                raise
    return [chat for chat in chats if len(chat) + NEW_TOKENS <= max_model_len]


def copy_prompts(opening: list[int], vocabulary: range, block_size: int, max_model_len: int) -> list[list[int]]:
    """Builds prompts of random tokens, each of which ends with the start of a passage that it contains earlier.

    A trained model continues copying that passage with high confidence, but only if the passage's KV is correct.
    """
    block = max(block_size, 16)
    rng = random.Random(0)
    # Cover prompts whose last KV block is full, nearly full, half full and nearly empty.
    lengths = [3 * block - 1, 3 * block, 3 * block + 1, 3 * block + block // 2, 4 * block - 3, 4 * block, LONG_PROMPT]
    prompts = []
    for length in lengths:
        length = min(length, max_model_len - NEW_TOKENS)
        # sampled without replacement, as repeated tokens make the copy ambiguous
        pool = list(vocabulary) * ceil(length / len(vocabulary))
        text = opening + rng.sample(pool, length - len(opening) - REPEATED_TOKENS)
        # The model attends to the first and last blocks in any case. To test others, place the passage to copy across
        # the boundary between the two blocks before the last.
        boundary = max(1, (length - 1) // block - 1) * block
        first_copied = min(boundary - NEW_TOKENS // 2, len(text) - NEW_TOKENS)
        start = max(len(opening), first_copied - REPEATED_TOKENS)
        prompts.append(text + text[start : start + REPEATED_TOKENS])
    return prompts


async def _generate(client: ApiClient, prompt: ParityPrompt, route: str, advance: Callable[[], object]) -> Continuation:
    body = {
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "repetition_penalty": 1,  # the model's default penalty could discourage copying
        "ignore_eos": True,
        "return_tokens_as_token_ids": True,
        "cache_salt": uuid4().hex,
    }
    try:
        tokens = await _request_tokens(client, prompt, body, {ROUTE_HEADER: route})
        if len(tokens) != NEW_TOKENS:
            return RequestFailed(f"{len(tokens)} tokens came back, not {NEW_TOKENS}")
        for each in tokens:
            chosen = each.top_logprobs[each.token]
            if not isfinite(chosen) or not isfinite(sum(each.top_logprobs.values())):
                return RequestFailed("its logprobs are not finite")
        return tokens
    except RequestFailed as error:
        return error
    except (LookupError, TypeError, ValueError):
        return RequestFailed("the reply lacks a logprob for some token")
    finally:
        advance()


async def _request_tokens(
    client: ApiClient, prompt: ParityPrompt, body: dict[str, Any], headers: dict[str, str]
) -> list[GreedyToken]:
    if isinstance(prompt, ImageChat):
        body = body | {"messages": prompt.messages, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        reply = await client.post("/v1/chat/completions", body, headers)
        return [
            GreedyToken(each["token"], {top["token"]: top["logprob"] for top in (*each["top_logprobs"], each)})
            for each in reply["choices"][0]["logprobs"]["content"]
        ]
    reply = await client.post("/v1/completions", body | {"prompt": prompt, "logprobs": TOP_LOGPROBS}, headers)
    logprobs = reply["choices"][0]["logprobs"]
    return [GreedyToken(*pair) for pair in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)]


def _check_pair(
    pair: str,
    prompts: list[ParityPrompt],
    handoffs: list[Continuation],
    references: list[Continuation],
    tolerance: ParityTolerance,
    delta: StatusDelta,
    result: EvalResult,
) -> None:
    comparisons = []
    rows = []
    problems = []
    for index, (prompt, handoff, reference) in enumerate(zip(prompts, handoffs, references, strict=True)):
        has_images = isinstance(prompt, ImageChat)
        label = f"prompt {index} ({len(prompt)} tokens{', with images' if has_images else ''})"
        if isinstance(handoff, RequestFailed):
            problems.append(f"{label} failed through the hand-off: {handoff}")
        elif isinstance(reference, RequestFailed):
            problems.append(f"{label} failed on decode alone: {reference}")
        else:
            comparison = compare_logprobs(handoff, reference, tolerance)
            comparisons.append(comparison)
            rows.append({"prompt": index, "prompt_tokens": len(prompt), "has_images": has_images, **asdict(comparison)})
            if comparison.problem:
                problems.append(f"{label} diverges at position {comparison.position}: {comparison.problem}")
    compared = sum(each.compared for each in comparisons)
    if not problems and compared < len(prompts):
        problems.append(f"near-ties left only {compared} positions to compare; try --dtype float32")

    if problems:
        message = f"{problems[0]} ({len(problems)} of {len(prompts)} prompts fail)"
    else:
        drift = max(each.drift for each in comparisons)
        jump = max(each.jump for each in comparisons)
        margins = f"drift {drift:.2g} of {tolerance.drift:g} allowed, jump {jump:.2g} of {tolerance.jump:g}"
        message = f"{compared} positions agree; {margins}"
    result.add_check(f"{pair}: parity", message, passed=not problems)
    proof = prove_transfer(delta, len(prompts), uncached_tokens=sum(map(len, prompts)))
    result.add_proof(f"{pair}: transfer", proof)
    result.details["pairs"].append({"pair": pair, "prompts": rows, "problems": problems, "transfer": asdict(proof)})


def tolerance_for(dtype: str | None, kv_dtypes: Iterable[str | None]) -> ParityTolerance:
    """The tolerance of the least precise dtype. An unknown dtype counts as bfloat16, and an unknown KV dtype as fp8."""
    tolerances = [TOLERANCES.get(dtype or "", TOLERANCES["bfloat16"])]
    for kv_dtype in kv_dtypes:
        if kv_dtype is not None and kv_dtype != "auto":
            tolerances.append(TOLERANCES.get(kv_dtype, TOLERANCES["fp8"]))
    return max(tolerances, key=lambda tolerance: tolerance.drift)


def compare_logprobs(
    handoff: Sequence[GreedyToken], reference: Sequence[GreedyToken], tolerance: ParityTolerance
) -> LogprobComparison:
    """Compares two greedy continuations of one prompt, to tell rounding noise from wrong KV."""
    jumps: list[float] = []
    drifts = []
    mismatch = ""
    for ours, theirs in zip(handoff, reference, strict=True):
        listed = ours.top_logprobs.keys() | theirs.top_logprobs.keys()
        jumps.append(max(_logprob_difference(ours, theirs, token) for token in (ours.token, theirs.token)))
        drifts.append(fmean(_logprob_difference(ours, theirs, token) for token in listed))
        if ours.token != theirs.token:
            mismatch = f"; at position {len(jumps) - 1} the hand-off gave {ours.token} for {theirs.token}"
            break  # later positions have different contexts, so they cannot be compared

    later_drifts = drifts[1:]  # the first token needs no transferred KV
    drift = median(later_drifts) if later_drifts else 0.0
    positions = min(max(1, len(later_drifts)), STABLE_MEDIAN_POSITIONS)
    max_drift = tolerance.drift * sqrt(STABLE_MEDIAN_POSITIONS / positions)
    position = None
    problem = None
    if drift > max_drift:
        position = next(index for index, each in enumerate(later_drifts, 1) if each > max_drift)
        problem = f"logprobs drift by {drift:.3g} (at most {max_drift:.3g} allowed){mismatch}"
    elif max(jumps) > tolerance.jump:
        position = next(index for index, each in enumerate(jumps) if each > tolerance.jump)
        limit = f"(at most {tolerance.jump:g} allowed)"
        problem = f"a chosen token's logprob differs by {jumps[position]:.3g} {limit}{mismatch}"
    return LogprobComparison(len(later_drifts), drift, max(jumps), position, problem)


def _logprob_difference(a: GreedyToken, b: GreedyToken, token: str) -> float:
    """If the token is in only one side's top logprobs, returns a lower bound, using the other side's lowest logprob."""
    if token in a.top_logprobs and token in b.top_logprobs:
        return abs(a.top_logprobs[token] - b.top_logprobs[token])
    listing, other = (a, b) if token in a.top_logprobs else (b, a)
    return max(0.0, listing.top_logprobs[token] - min(other.top_logprobs.values()))
